"""The CPU backend: each kernel's own Python function, on pieces that fit the cache."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from types import SimpleNamespace

import numpy as np

from gradwire_workers.backends.backend import BLOCK, LANES, Backend, Blocks, accumulate_in_pieces, block_count
from gradwire_workers.backends.cpu.threads import SMALL, spread
from gradwire_workers.backends.kernels import Job, Kernel
from gradwire_workers.backends.update import Array

_PIECE = 4 * BLOCK

Loop = Callable[[np.ndarray, np.ndarray], object]  # reads the first flat array and fills the second


def _unpacked(kernel: Kernel, arguments: Sequence[Array]) -> tuple[SimpleNamespace, Sequence[Array]]:
    arrays = arguments[: kernel.program.arrays]
    scalars = np.array(arguments[kernel.program.arrays :], arrays[0].dtype)
    return SimpleNamespace(**dict(zip(kernel.scalars, scalars, strict=True))), arrays


def _apply(kernel: Kernel, *arguments: Array) -> bool:
    with np.errstate(all="ignore"):
        h, arrays = _unpacked(kernel, arguments)
        for start in range(0, arrays[0].size, _PIECE):
            pieces = [array[start : start + _PIECE] for array in arrays]
            stores, finite = kernel(h, *pieces)
            for index, values in stores.items():
                np.copyto(pieces[index], values, casting="no")
            if not finite.all():
                return False
    return True


def _add_terms(kernel: Kernel, sums: np.ndarray, *arguments: Array) -> None:
    with np.errstate(all="ignore"):
        h, arrays = _unpacked(kernel, arguments)
        rows = sums.reshape(-1, len(kernel.program.terms))
        for start in range(0, arrays[0].size, _PIECE):
            pieces = [array[start : start + _PIECE] for array in arrays]
            size = pieces[0].size
            for index, term in enumerate(kernel.function(h, *pieces)):
                padded = _padding(size)
                padded.ravel()[:size] = term
                rows[start // BLOCK : (start + _PIECE) // BLOCK, index] = _folded(padded)


def _sum_blocks(array: np.ndarray, sums: np.ndarray) -> None:
    with np.errstate(all="ignore"):
        for first in range(0, len(sums), 8):
            piece = array[first * BLOCK : (first + 8) * BLOCK]
            squares = _padding(piece.size)
            np.square(piece, out=squares.ravel()[: piece.size], dtype=np.float64)
            sums[first : first + 8] = _folded(squares)


def _padding(size: int) -> np.ndarray:
    """Zeros with room for so many terms, by block, turn and lane."""
    return np.zeros((block_count(size), -(-min(size, BLOCK) // LANES), LANES))


def _folded(terms: np.ndarray) -> np.ndarray:
    lanes: np.ndarray = terms.sum(axis=1)  # NumPy adds in turn along any axis but the last
    while half := lanes.shape[1] // 2:
        lanes = lanes[:, :half] + lanes[:, half:]
    return lanes[:, 0]


def _axis_sum(array: np.ndarray, axis: int) -> np.ndarray:
    array = array.swapaxes(0, axis)
    while half := len(array) // 2:
        folded = array[:half] + array[half : 2 * half]
        if len(array) % 2:
            folded[:1] += array[-1:]
        array = folded
    return array.swapaxes(0, axis).copy()


def _copy(source: np.ndarray, target: np.ndarray) -> None:
    target[:] = source


def _cast(source: np.ndarray, target: np.ndarray) -> None:
    with np.errstate(all="ignore"):
        np.copyto(target, source, casting="unsafe")


class NumpyBackend(Backend):
    name = "numpy"
    stack_elements = _PIECE  # More would leave the cache.

    def __init__(self, reason: str = "") -> None:
        self.reason = reason

    def _kernel_loop(self, kernel: Kernel) -> Callable[..., bool]:
        """A function of the flat arrays and then the scalars."""
        return partial(_apply, kernel)

    def _terms_loop(self, kernel: Kernel) -> Callable[..., None]:
        """A function of the flat sums that it fills, the flat arrays and the scalars."""
        return partial(_add_terms, kernel)

    def _sum_loop(self, dtype: np.dtype) -> Loop:
        return _sum_blocks

    def _cast_loop(self, source: np.dtype, target: np.dtype) -> Loop:
        return _cast

    def _accumulate_loop(self, dtype: np.dtype) -> Callable[..., None]:
        return partial(accumulate_in_pieces, _PIECE)

    def accumulate(self, total: Array, value: Array, base: Array | None, factor: float) -> None:
        loop = self._accumulate_loop(value.dtype)

        def work(_: int, share: slice | None) -> None:
            part = share or slice(None)
            loop(total[part], value[part], None if base is None else base[part], factor)

        spread(work, [total.size])

    def axis_sums(self, wanted: Sequence[tuple[Array, int]]) -> list[Array]:
        return [_axis_sum(array, axis) for array, axis in wanted]

    def _empty(self, shape: tuple[int, ...], dtype: np.dtype) -> Array:
        size = math.prod(shape)
        if size < SMALL:
            return np.empty(shape, dtype)
        # NumPy aligns to 16 bytes, and vectors that straddle cache lines can halve a loop's speed.
        memory = np.empty(size * dtype.itemsize + 64, np.uint8)
        return np.ndarray(shape, dtype, memory, -memory.ctypes.data % 64)

    def upload(self, arrays: Sequence[np.ndarray], dtypes: Sequence[np.dtype]) -> list[Array]:
        results = []
        sources = []
        targets = []
        for array, dtype in zip(arrays, dtypes, strict=True):
            flags = array.flags
            if array.dtype != dtype or not (flags.c_contiguous and flags.aligned):
                sources.append(array)
                array = self._empty(array.shape, np.dtype(dtype))
                targets.append(array)
            results.append(array)
        if sources:
            self.download(sources, targets)
        return results

    def download(self, arrays: Sequence[Array], outs: Sequence[np.ndarray]) -> None:
        pairs = []
        for array, out in zip(arrays, outs, strict=True):
            if out.size < SMALL and array.dtype is out.dtype and array.shape == out.shape:
                out[...] = array
            else:
                pairs.append((array.ravel(), flat_view(out, array)))

        def work(i: int, part: slice | None) -> None:
            source, target = pairs[i]
            loop = _copy if source.dtype == target.dtype else self._cast_loop(source.dtype, target.dtype)
            if part:
                loop(source[part], target[part])
            else:
                loop(source, target)

        if pairs:
            spread(work, [target.size for _, target in pairs])

    def _block_sums(self, arrays: Sequence[Array], blocks: Blocks) -> np.ndarray:
        starts = blocks.starts
        sums = np.empty(starts[-1])

        def work(i: int, part: slice | None) -> None:
            array = arrays[i].ravel()
            out = sums[starts[i] : starts[i + 1]]
            if part:
                array = array[part]
                out = out[part.start // BLOCK : part.stop // BLOCK]
            self._sum_loop(array.dtype)(array, out)

        spread(work, blocks.sizes)
        return sums

    def _block_totals(self, jobs: Sequence[Job]) -> list[np.ndarray]:
        sizes = [arrays[0].size for _, arrays, _ in jobs]
        sums = [
            np.zeros((block_count(arrays[0].size), len(kernel.program.terms))) for kernel, arrays, _ in jobs
        ]

        def work(i: int, part: slice | None) -> None:
            kernel, arrays, scalars = jobs[i]
            out = sums[i][part.start // BLOCK : part.stop // BLOCK] if part else sums[i]
            flat = [array.ravel()[part or slice(None)] for array in arrays]
            self._terms_loop(kernel)(out.ravel(), *flat, *scalars)

        spread(work, sizes)
        return sums

    def launch(self, jobs: Iterable[Job], count: int) -> list[bool]:
        listed = list(jobs)
        finite = [True] * count

        def work(i: int, part: slice | None) -> None:
            kernel, arrays, scalars = listed[i]
            flat = [array.ravel()[part] for array in arrays] if part else map(np.ndarray.ravel, arrays)
            if not self._kernel_loop(kernel)(*flat, *scalars):
                finite[i] = False

        spread(work, [job[1][0].size for job in listed])
        return finite


def flat_view(out: np.ndarray, array: Array) -> np.ndarray:
    """`out` as one axis of the same memory, to be filled from `array`."""
    if out.size != array.size or not out.flags.c_contiguous:
        raise ValueError(f"out must be contiguous and hold {array.size} elements")
    return out.ravel()
