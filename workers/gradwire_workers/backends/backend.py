"""The contract of a backend, and the part of it that is the same on every device."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import lru_cache
from itertools import accumulate, islice
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from gradwire_workers.backends.kernels import Job, first_jobs, later_job
from gradwire_workers.backends.update import Array, Update
from gradwire_workers.rules.stages import Begin, Fused, Norms, Stages

# The one order of every sum of squares. An array is cut into blocks. In a block, lane j adds up elements
# j, j + LANES, ... in turn, and the upper half of the lanes is added to the lower until one is left.
# The blocks' sums are then added in turn.
BLOCK = 8192
LANES = 128


class Blocks(NamedTuple):
    """How arrays of these `sizes` are cut. An empty one has one block, whose sum is 0."""

    sizes: tuple[int, ...]
    starts: list[int]  # each array's first block, and then the number of blocks
    owners: np.ndarray  # each block's array


@lru_cache(16)
def _blocks(sizes: tuple[int, ...]) -> Blocks:
    counts = [-(-size // BLOCK) or 1 for size in sizes]
    return Blocks(sizes, [0, *accumulate(counts)], np.arange(len(sizes)).repeat(counts))


class Backend(ABC):
    """A method has finished when it returns. Several threads may call at once, on different arrays."""

    name: str
    reason: str
    xp: Any = np
    memory_bytes: int | None = None

    def device(self) -> AbstractContextManager[object]:
        """Within this, calls of `xp` reach the backend's device."""
        return nullcontext()

    def full(self, shape: tuple[int, ...], fill: float, dtype: Any) -> Array:
        with self.device(), np.errstate(over="ignore"):
            array = self._empty(shape, np.dtype(dtype))
            array.fill(array.dtype.type(fill))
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
        sums = self._block_sums(arrays, blocks)
        if len(sums) > len(arrays):
            sums = np.bincount(blocks.owners, sums)  # adds in turn, unlike `sum`
        return sums.tolist()  # type: ignore[no-any-return]

    def accumulate(self, total: Array, value: Array, base: Array | None, factor: float) -> None:
        """Adds factor·(value − base) to a float64 `total`, with the same bits everywhere. All are flat."""
        with self.device():
            accumulate_in_pieces(1 << 24, total, value, base, factor)
            self._wait()

    def ready(self, updates: Sequence[Update]) -> bool:
        """False if `run` would have to wait for a compiler."""
        return True

    def run(self, updates: Sequence[Update]) -> list[bool]:
        """Applies the updates in place, and says for each whether its result is finite.

        One that is not leaves its parameter and state undefined.
        """
        for update in updates:
            if update.rows is not None or not update.rule.elementwise:
                return self._run_staged(updates)
        return self._launch(first_jobs(updates), len(updates))

    def _run_staged(self, updates: Sequence[Update]) -> list[bool]:
        with self.device(), np.errstate(all="ignore"):
            rows = [None if update.rows is None else self.xp.asarray(update.rows) for update in updates]
            dense = list(map(_gather, updates, rows))
            finite = self._run_in_lockstep(dense)
            for update, part, indices in zip(updates, dense, rows, strict=True):
                if indices is not None:
                    for whole, piece in zip(_written(update), _written(part), strict=True):
                        whole[indices] = piece
            self._wait()
            return finite

    def _run_in_lockstep(self, updates: Sequence[Update]) -> list[bool]:
        """Takes every update one stage further at a time, so that they share launches."""
        finite = [True] * len(updates)
        stages = [self._stages(update) for update in updates]
        answers: dict[int, Any] = {i: None for i, update in enumerate(updates) if update.gradient.size}
        while answers:
            jobs: dict[int, Job] = {}
            norms: dict[int, tuple[Array, ...]] = {}
            for i, answer in answers.items():
                with suppress(StopIteration):
                    match stages[i].send(answer):
                        case Begin() as stage:
                            (jobs[i],) = first_jobs([replace(updates[i], state=stage.arrays)])
                        case Fused() as stage:
                            jobs[i] = later_job(updates[i], stage)
                        case Norms() as stage:
                            norms[i] = stage.arrays
            squares = iter(self.sum_squares([array for arrays in norms.values() for array in arrays]))
            answers = {i: list(map(math.sqrt, islice(squares, len(arrays)))) for i, arrays in norms.items()}
            for i, lengths in answers.items():
                finite[i] = all(map(math.isfinite, lengths))
            for i, ok in zip(jobs, self._launch(jobs.values(), len(jobs)), strict=True):
                finite[i] = ok
                answers[i] = None
            answers = {i: answer for i, answer in answers.items() if finite[i]}
        return finite

    def _stages(self, update: Update) -> Stages:
        if not update.rule.elementwise:
            h = SimpleNamespace(**dict(zip(update.rule.scalar_names, update.scalars, strict=True)))
            yield from update.rule.stages(h, self.xp, update.parameter, *update.state)
        else:
            yield Begin(*update.state)

    def _wait(self) -> None:  # noqa: B027
        """Returns once the device has done all that `xp` was asked to."""

    @abstractmethod
    def _empty(self, shape: tuple[int, ...], dtype: np.dtype) -> Array: ...

    @abstractmethod
    def _launch(self, jobs: Iterable[Job], count: int) -> list[bool]:
        """Runs `count` jobs, and says for each whether all that it stored is finite."""

    @abstractmethod
    def _block_sums(self, arrays: Sequence[Array], blocks: Blocks) -> np.ndarray:
        """The sum of squares of each block."""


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
    return update.rows is not None or not update.rule.elementwise


def _written(update: Update) -> tuple[Array, ...]:
    return update.parameter, *update.state


def _gather(update: Update, rows: Array | None) -> Update:
    if rows is None:
        return update
    parameter, *state = (array.take(rows, axis=0) for array in _written(update))
    return replace(update, parameter=parameter, state=tuple(state), rows=None)
