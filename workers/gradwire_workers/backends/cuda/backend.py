"""The GPU backend: state stays on the card, and one kernel updates the tensors of many sessions."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from struct import Struct

import cupy
import numpy as np

from gradwire_workers.backends.backend import Backend, Blocks, block_count, staged
from gradwire_workers.backends.cpu.numba_backend import NumbaBackend
from gradwire_workers.backends.cuda.axis_sums import AxisSums
from gradwire_workers.backends.cuda.launch import Compiled, Launches, pinned
from gradwire_workers.backends.cuda.source import kernel_source, sum_source
from gradwire_workers.backends.cuda.transfer import Transfers
from gradwire_workers.backends.kernels import Job, Kernel, whole_kernel
from gradwire_workers.backends.update import Array, Update

# How the runtime, the driver and cuBLAS say what CuPy's own allocator raises MemoryError for.
_NO_MEMORY = ("cudaErrorMemoryAllocation", "CUDA_ERROR_OUT_OF_MEMORY", "CUBLAS_STATUS_ALLOC_FAILED")

# Jobs are launched once this many elements wait, and twice as many the next time. So a small batch is one
# launch a kernel, and the device works on the start of a large one while the host prepares the rest.
_FIRST_WAVE = 1 << 22

_Columns = tuple[list[int], list[int], list[Array], list[bytes]]  # sizes, `out` addresses, arrays, scalars


class CudaBackend(Backend):
    """Everything runs on the default stream, and so in order with whatever callers do through `xp`."""

    xp = cupy
    stack_elements = 1 << 24  # This fills the card, and bounds the temporary arrays.

    def __init__(self, index: int, *, wait: bool = False) -> None:
        self.name = f"cuda:{index}"
        self._index = index
        self._compiled: dict[Kernel, Compiled] = {}
        self._staged: set[tuple[object, ...]] = set()
        self._axis_sums = AxisSums()
        with self.device():
            self.reason = cupy.cuda.runtime.getDeviceProperties(index)["name"].decode()
            self._sums = {4: Compiled(sum_source("float32")), 8: Compiled(sum_source("float64"))}
            self._transfers = Transfers(NumbaBackend(wait=wait))
            self.memory_bytes = cupy.cuda.runtime.memGetInfo()[0]
        if self.sum_squares(self.upload([np.array([3.0, 4.0])], [np.dtype(np.float32)])) != [25]:
            raise RuntimeError("a probe kernel gave the wrong answer")

    def prepare(self) -> None:
        # `ready` knows only the kernels of updates, so this one would compile on the event loop.
        self.make_gaussian([self.full((1,), 0, dtype) for dtype in (np.float32, np.float64)], 1.0)

    @contextmanager
    def device(self) -> Iterator[None]:
        try:
            with cupy.cuda.Device(self._index):
                yield
        except RuntimeError as error:
            if any(status in str(error) for status in _NO_MEMORY):
                raise MemoryError(str(error)) from error
            raise

    def upload(self, arrays: Sequence[np.ndarray], dtypes: Sequence[np.dtype]) -> list[Array]:
        with self.device():
            outs = [self._empty(array.shape, dtype) for array, dtype in zip(arrays, dtypes, strict=True)]
            self._transfers.upload(arrays, outs)
        return outs

    def download(self, arrays: Sequence[Array], outs: Sequence[np.ndarray]) -> None:
        with self.device():
            self._transfers.download([a if a.flags.c_contiguous else a.copy() for a in arrays], outs)

    def axis_sums(self, wanted: Sequence[tuple[Array, int]]) -> list[Array]:
        with self.device():
            return self._axis_sums(wanted)

    def ready(self, updates: Sequence[Update]) -> bool:
        return all(
            _variant(update) in self._staged if staged(update) else whole_kernel(update) in self._compiled
            for update in updates
        )

    def _run_staged(self, updates: Sequence[Update]) -> list[bool]:
        finite = super()._run_staged(updates)
        self._staged.update(
            _variant(update) for update, ok in zip(updates, finite, strict=True) if ok and staged(update)
        )
        return finite

    def _empty(self, shape: tuple[int, ...], dtype: np.dtype) -> Array:
        return cupy.ndarray(shape, dtype)

    def _wait(self) -> None:
        cupy.cuda.Stream.null.synchronize()

    def launch(self, jobs: Iterable[Job], count: int) -> list[bool]:
        if not count:
            return []
        with self.device(), Launches() as launches:
            failed, address = pinned(count, np.bool_)
            failed.fill(False)
            self._start(launches, jobs, range(address, address + count))
        return (~failed).tolist()  # type: ignore[no-any-return]

    def _block_totals(self, jobs: Sequence[Job]) -> list[np.ndarray]:
        shapes = [(block_count(arrays[0].size), len(kernel.program.terms)) for kernel, arrays, _ in jobs]
        starts = [0, *accumulate(blocks * terms for blocks, terms in shapes)]
        with self.device(), Launches() as launches:
            sums, address = pinned(starts.pop(), np.float64)
            sums.fill(0)
            self._start(launches, jobs, [address + 8 * start for start in starts])
        return [part.reshape(shape) for part, shape in zip(np.split(sums, starts[1:]), shapes, strict=True)]

    def _start(self, launches: Launches, jobs: Iterable[Job], outs: Iterable[int]) -> None:
        """Launches the jobs. Each reports to its address in `outs`."""
        for kernel, (sizes, own_outs, arrays, scalars) in _waves(jobs, outs):
            if kernel not in self._compiled:
                self._compiled.setdefault(kernel, Compiled(kernel_source(kernel.program)))
            addresses = [array.data.ptr for array in arrays]
            launches.launch(self._compiled[kernel], sizes, own_outs, addresses, b"".join(scalars))

    def _block_sums(self, arrays: Sequence[Array], blocks: Blocks) -> np.ndarray:
        starts = blocks.starts
        with self.device(), Launches() as launches:
            sums, address = pinned(starts[-1], np.float64)
            sums.fill(0)
            widths = [array.itemsize for array in arrays]
            for width in set(widths):
                chosen = [i for i, own in enumerate(widths) if own == width]
                sizes = [arrays[i].size for i in chosen]
                outs = [address + 8 * starts[i] for i in chosen]
                launches.launch(self._sums[width], sizes, outs, [arrays[i].data.ptr for i in chosen])
        return sums


def _waves(jobs: Iterable[Job], outs: Iterable[int]) -> Iterator[tuple[Kernel, _Columns]]:
    """Gathers the jobs of each kernel for one launch."""
    tables: dict[Kernel, _Columns] = {}
    waiting = 0
    wave = _FIRST_WAVE
    last_kernel = None
    last_scalars = None
    for out, (kernel, arrays, scalars) in zip(outs, jobs, strict=True):
        if kernel is not last_kernel:
            sizes, all_outs, all_arrays, all_scalars = tables.setdefault(kernel, ([], [], [], []))
            last_kernel = kernel
            pack = Struct(f"{len(scalars)}d").pack
        if scalars is not last_scalars:
            last_scalars = scalars
            packed = pack(*scalars)
        size = arrays[0].size
        sizes.append(size)
        all_outs.append(out)
        all_arrays += arrays
        all_scalars.append(packed)
        waiting = waiting + size
        if waiting >= wave:
            yield from tables.items()
            tables = {}
            wave = 2 * waiting
            waiting = 0
            last_kernel = None
    yield from tables.items()


def _variant(update: Update) -> tuple[object, ...]:
    """What decides which kernels, CuPy's own included, the stages of an update need."""
    options = update.clip_value is None, update.scale is None, update.noise is None, update.average is None
    return update.rule.form, update.parameter.itemsize, update.parameter.ndim, len(update.state), *options
