"""The contract of a backend, and the part of it that is the same on every device."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from gradwire_workers.backends import gaussian, lockstep
from gradwire_workers.backends.kernels import Job, whole_jobs
from gradwire_workers.backends.update import Array, Update
from gradwire_workers.backends.work import average_job
from gradwire_workers.rules import Slot

# The one order of every sum. An array is cut into blocks. In a block, lane j adds up elements
# j, j + LANES, ... in turn, and the upper half of the lanes is added to the lower until one is left.
# The blocks' sums are then added in turn.
BLOCK = 8192
LANES = 128


class Blocks(NamedTuple):
    """How arrays of these `sizes` are cut. An empty one has one block, whose sum is 0."""

    sizes: tuple[int, ...]
    starts: list[int]  # each array's first block, and then the number of blocks
    owners: np.ndarray  # each block's array
    bounds: np.ndarray  # with the arrays end to end, where each block starts, and then where the last ends

    def totals(self, sums: np.ndarray) -> list[float]:
        """Each array's sum, from those of the blocks."""
        if len(sums) > len(self.sizes):
            sums = np.bincount(self.owners, sums)  # adds in turn, unlike `sum`
        return sums.tolist()  # type: ignore[no-any-return]


@lru_cache(16)
def _blocks(sizes: tuple[int, ...]) -> Blocks:
    counts = [block_count(size) for size in sizes]
    starts = [0, *accumulate(counts)]
    lengths = np.full(starts[-1] + 1, BLOCK)
    lengths[0] = 0
    lengths[starts[1:]] = np.subtract(sizes, BLOCK * np.subtract(counts, 1))  # Each array's last block.
    return Blocks(sizes, starts, np.arange(len(sizes)).repeat(counts), lengths.cumsum())


class Backend(ABC):
    """A method has finished when it returns. Several threads may call at once, on different arrays."""

    name: str
    reason: str
    xp: Any = np
    memory_bytes: int | None = None
    stack_elements: int  # the most in the arrays that a `Stacked` stage takes at once

    def prepare(self) -> None:  # noqa: B027
        """Does now what would otherwise slow a worker's first steps."""

    def device(self) -> AbstractContextManager[object]:
        """Within this, calls of `xp` reach the backend's device."""
        return nullcontext()

    def full(self, shape: tuple[int, ...], fill: float, dtype: Any) -> Array:
        with self.device(), np.errstate(over="ignore"):
            array = self._empty(shape, np.dtype(dtype))
            array.fill(array.dtype.type(fill))
            return array

    def new_state(self, slot: Slot, parameter: Array) -> Array:
        """One array of the parameter's state, as it starts."""
        if slot.fill != "parameter":
            return self.full(slot.shape, slot.fill, parameter.dtype)
        with self.device():
            array = self._empty(slot.shape, parameter.dtype)
            array[...] = parameter
            return array

    @abstractmethod
    def upload(self, arrays: Sequence[np.ndarray], dtypes: Sequence[np.dtype]) -> list[Array]:
        """The arrays on the device, contiguous and in these dtypes. They may share memory."""

    @abstractmethod
    def download(self, arrays: Sequence[Array], outs: Sequence[np.ndarray]) -> None:
        """Fills each contiguous `out` from its array, rounding to nearest even."""

    def sum_squares(self, arrays: Sequence[Array]) -> list[float]:
        """Each array's sum of squares in float64, with the same bits on every backend."""
        if not arrays:
            return []
        blocks = _blocks(tuple([array.size for array in arrays]))
        return blocks.totals(self._block_sums(arrays, blocks))

    def sum_squares_within(self, whole: Array, sizes: tuple[int, ...]) -> list[float]:
        """`sum_squares` of the arrays of these sizes that lie end to end in a flat one."""
        blocks = _blocks(sizes)
        return blocks.totals(self._block_sums_within(whole, blocks))

    def _block_sums_within(self, whole: Array, blocks: Blocks) -> np.ndarray:
        bounds = pairwise(blocks.bounds[blocks.starts].tolist())
        return self._block_sums([whole[start:end] for start, end in bounds], blocks)

    @abstractmethod
    def axis_sums(self, wanted: Sequence[tuple[Array, int]]) -> list[Array]:
        """The sums of each contiguous array along its axis, which stays with length 1.

        The upper half is added to the lower, and then an odd last element to the first, until one is left.
        """

    def accumulate(self, total: Array, value: Array, base: Array | None, factor: float) -> None:
        """Adds factor·(value − base) to a float64 `total`, with the same bits everywhere. All are flat."""
        with self.device():
            accumulate_in_pieces(1 << 24, total, value, base, factor)
            self._wait()

    def make_gaussian(self, arrays: Sequence[Array], sigma: float) -> bool:
        """Turns uniform signed 32-bit integers into noise, in place, and says whether all of it is finite."""
        jobs = [(gaussian.kernel(array.dtype), (array,), (sigma, math.inf)) for array in arrays]
        return all(self.launch(jobs, len(jobs)))

    def ready(self, updates: Sequence[Update]) -> bool:
        """False if `run` would have to wait for a compiler."""
        return True

    def run(self, updates: Sequence[Update]) -> list[bool]:
        """Applies the updates in place, and says for each whether its result is finite.

        One that is not leaves its parameter and state half written, with an offending value among them.
        """
        if any(map(staged, updates)):
            return self._run_staged(updates)
        return self.launch(whole_jobs(updates), len(updates))

    def _run_staged(self, updates: Sequence[Update]) -> list[bool]:
        with self.device(), np.errstate(all="ignore"):
            rows = [None if update.rows is None else self.xp.asarray(update.rows) for update in updates]
            dense = list(map(_gather, updates, rows, strict=True))
            finite = lockstep.Lockstep(self, dense).run()
            averages = {}
            for i, (update, part, indices) in enumerate(zip(updates, dense, rows, strict=True)):
                if indices is not None:
                    for whole, piece in zip(_written(update), _written(part), strict=True):
                        whole[indices] = piece
                    if update.average is not None and finite[i]:
                        averages[i] = average_job(update)
            for i, ok in zip(averages, self.launch(averages.values(), len(averages)), strict=True):
                finite[i] = ok
            self._wait()
            return finite

    def totals(self, jobs: Sequence[Job]) -> list[list[float]]:
        """The sum of each term of each job, in float64."""
        # `cumsum` adds in turn, unlike `sum`.
        return [(0.0 + sums.cumsum(axis=0)[-1]).tolist() for sums in self._block_totals(jobs)]

    def _wait(self) -> None:  # noqa: B027
        """Returns once the device has done all that `xp` was asked to."""

    @abstractmethod
    def _empty(self, shape: tuple[int, ...], dtype: np.dtype) -> Array: ...

    @abstractmethod
    def launch(self, jobs: Iterable[Job], count: int) -> list[bool]:
        """Runs `count` jobs, and says for each whether all that it stored is finite."""

    @abstractmethod
    def _block_sums(self, arrays: Sequence[Array], blocks: Blocks) -> np.ndarray:
        """The sum of squares of each block."""

    @abstractmethod
    def _block_totals(self, jobs: Sequence[Job]) -> list[np.ndarray]:
        """For each job, a row for each block, with the sum of each term."""


def block_count(size: int) -> int:
    return -(-size // BLOCK) or 1


def accumulate_in_pieces(step: int, total: Array, value: Array, base: Array | None, factor: float) -> None:
    with np.errstate(all="ignore"):
        for start in range(0, total.size, step):
            term = value[start : start + step].astype(np.float64)
            piece = total[start : start + step]
            if base is not None:
                term -= base[start : start + step]
            term *= factor
            piece += term


def staged(update: Update) -> bool:
    """Whether an update is more than one kernel."""
    return update.rows is not None or update.rule.has_stages


def _written(update: Update) -> tuple[Array, ...]:
    return update.parameter, *update.state


def _gather(update: Update, rows: Array | None) -> Update:
    if rows is None:
        return update
    parameter, *state = (array.take(rows, axis=0) for array in _written(update))
    return replace(update, parameter=parameter, state=tuple(state), rows=None, average=None)
