"""The GPU backend: state stays on the card, and one kernel updates the tensors of many sessions."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import cupy
import numpy as np

from .backend import Backend, staged
from .cuda_launch import Compiled, Launches, Row, pinned
from .cuda_source import sum_source, update_source
from .cuda_transfer import Transfers
from .kernels import Job, Kernel, first_job
from .numba_backend import NumbaBackend
from .update import Array, Update

# How the runtime, the driver and cuBLAS say what CuPy's own allocator raises MemoryError for.
_NO_MEMORY = ("cudaErrorMemoryAllocation", "CUDA_ERROR_OUT_OF_MEMORY", "CUBLAS_STATUS_ALLOC_FAILED")


class CudaBackend(Backend):
    """Everything runs on the default stream, and so in order with whatever callers do through `xp`."""

    xp = cupy

    def __init__(self, index: int) -> None:
        self.name = f"cuda:{index}"
        self._index = index
        self._compiled: dict[Kernel, Compiled] = {}
        self._staged: set[tuple[object, ...]] = set()
        with self.device():
            self.reason = cupy.cuda.runtime.getDeviceProperties(index)["name"].decode()
            self._sums = {4: Compiled(sum_source("float32")), 8: Compiled(sum_source("float64"))}
            self._transfers = Transfers(NumbaBackend())
            self.memory_bytes = cupy.cuda.runtime.memGetInfo()[0]
        if self.sum_squares(self.upload([np.array([3.0, 4.0])], [np.dtype(np.float32)])) != [25]:
            raise RuntimeError("a probe kernel gave the wrong answer")

    @contextmanager
    def device(self) -> Iterator[None]:
        try:
            with cupy.cuda.Device(self._index):
                yield
        except RuntimeError as error:
            if any(status in str(error) for status in _NO_MEMORY):
                raise MemoryError(str(error)) from error
            raise

    def upload(
        self, arrays: Sequence[np.ndarray], dtypes: Sequence[np.dtype], *, copy: bool = False
    ) -> list[Array]:
        with self.device():
            outs = [cupy.ndarray(array.shape, dtype) for array, dtype in zip(arrays, dtypes, strict=True)]
            self._transfers.upload(arrays, outs)
        return outs

    def download(self, arrays: Sequence[Array], outs: Sequence[np.ndarray]) -> None:
        with self.device():
            self._transfers.download([a if a.flags.c_contiguous else a.copy() for a in arrays], outs)

    def ready(self, updates: Sequence[Update]) -> bool:
        return all(
            _variant(update) in self._staged if staged(update) else first_job(update)[0] in self._compiled
            for update in updates
        )

    def _run_in_stages(self, updates: Sequence[Update]) -> list[bool]:
        finite = super()._run_in_stages(updates)
        self._staged.update(map(_variant, updates))
        return finite

    def _wait(self) -> None:
        cupy.cuda.Stream.null.synchronize()

    def _compile(self, kernel: Kernel) -> Compiled:
        return self._compiled.setdefault(kernel, Compiled(update_source(kernel.program)))

    def _launch(self, jobs: Iterable[Job], count: int) -> list[bool]:
        def rows(address: int) -> Iterator[Row]:
            for flag, (kernel, arrays, scalars) in enumerate(jobs, address):
                compiled = self._compiled.get(kernel) or self._compile(kernel)
                yield compiled, arrays[0].size, (flag, *[array.data.ptr for array in arrays], *scalars)

        if not count:
            return []
        with self.device(), Launches() as launches:
            failed, address = pinned(count, np.bool_)
            failed.fill(False)
            launches.launch(rows(address))
        return (~failed).tolist()  # type: ignore[no-any-return]

    def _block_sums(self, arrays: Sequence[Array], starts: list[int]) -> np.ndarray:
        if not arrays:
            return np.empty(0)
        with self.device(), Launches() as launches:
            sums, address = pinned(starts[-1], np.float64)
            sums.fill(0)
            launches.launch(
                (self._sums[array.itemsize], array.size, (address + 8 * start, array.data.ptr))
                for array, start in zip(arrays, starts, strict=False)
            )
        return sums


def _variant(update: Update) -> tuple[object, ...]:
    """What decides which kernels, CuPy's own included, the stages of an update need."""
    options = update.clip_value is None, update.scale is None, update.noise is None
    return update.rule.form, update.parameter.itemsize, update.parameter.ndim, len(update.state), *options
