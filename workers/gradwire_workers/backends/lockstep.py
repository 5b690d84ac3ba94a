"""Takes many updates with stages one stage further at a time, so that they share launches."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import batched, islice
from typing import Any, Protocol

from gradwire_workers.backends.kernels import Job
from gradwire_workers.backends.update import Array, Update
from gradwire_workers.backends.work import Launch, Total, work_of
from gradwire_workers.rules.stages import Across, AxisSums, Norms, Row, Stacked

type Answers = dict[int, Any]  # by the update's index


class Device(Protocol):
    """The part of `Backend` that does the stages."""

    xp: Any
    stack_elements: int

    def launch(self, jobs: Iterable[Job], count: int) -> list[bool]: ...
    def totals(self, jobs: Sequence[Job]) -> list[list[float]]: ...
    def sum_squares(self, arrays: Sequence[Array]) -> list[float]: ...
    def axis_sums(self, wanted: Sequence[tuple[Array, int]]) -> list[Array]: ...


class Lockstep:
    """Each kind of task has a method, which answers the updates that are still finite after it."""

    def __init__(self, device: Device, updates: Sequence[Update]) -> None:
        self._device = device
        self._updates = updates
        self._finite = [True] * len(updates)
        self._waiting: dict[int, Across] = {}

    def run(self) -> list[bool]:
        """Applies the updates, and says for each whether its result is finite."""
        methods: dict[type, Callable[[dict[int, Any]], Answers]] = {
            Launch: self._launch,
            Total: self._totals,
            Norms: self._norms,
            AxisSums: self._axis_sums,
            Stacked: self._stacked,
            Across: self._wait,
        }
        work = [work_of(update, self._device.xp) for update in self._updates]
        answers: Answers = {i: None for i, update in enumerate(self._updates) if update.gradient.size}
        while answers:
            tasks: defaultdict[type, dict[int, Any]] = defaultdict(dict)
            for i, answer in answers.items():
                try:
                    task = work[i].send(answer)
                except StopIteration:
                    continue
                tasks[type(task)][i] = task
            answers = {}
            for kind, own in tasks.items():
                answers |= methods[kind](own)
            if not answers:  # Only now has every tensor arrived that is going to.
                answers = self._meet()
        return self._finite

    def _launch(self, tasks: dict[int, Launch]) -> Answers:
        verdicts = self._device.launch([task.job for task in tasks.values()], len(tasks))
        for i, is_finite in zip(tasks, verdicts, strict=True):
            self._finite[i] = is_finite
        return {i: None for i in tasks if self._finite[i]}

    def _totals(self, tasks: dict[int, Total]) -> Answers:
        totals = self._device.totals([task.job for task in tasks.values()])
        return self._if_finite(dict(zip(tasks, totals, strict=True)))

    def _norms(self, stages: dict[int, Norms]) -> Answers:
        squares = self._device.sum_squares([array for stage in stages.values() for array in stage.arrays])
        norms = map(math.sqrt, squares)
        return self._if_finite({i: list(islice(norms, len(stage.arrays))) for i, stage in stages.items()})

    def _if_finite(self, answers: dict[int, list[float]]) -> Answers:
        for i, numbers in answers.items():
            self._finite[i] = all(map(math.isfinite, numbers))
        return {i: numbers for i, numbers in answers.items() if self._finite[i]}

    def _axis_sums(self, stages: dict[int, AxisSums]) -> Answers:
        wanted = [(stage.array, axis) for stage in stages.values() for axis in stage.axes]
        sums = iter(self._device.axis_sums(wanted))
        return {i: list(islice(sums, len(stage.axes))) for i, stage in stages.items()}

    def _stacked(self, stages: dict[int, Stacked]) -> Answers:
        # A stack holds one session's arrays, since its height can change the last bits.
        alike: dict[object, list[int]] = {}
        for i, stage in stages.items():
            array = stage.array
            key = (self._updates[i].step, stage.function, stage.settings, array.shape, array.dtype)
            alike.setdefault(key, []).append(i)
        answers: Answers = {}
        for members in alike.values():
            first = stages[members[0]]
            height = max(1, self._device.stack_elements // first.array.size)
            for together in batched(members, height, strict=False):
                arrays = [stages[i].array for i in together]
                stack = self._device.xp.stack(arrays) if len(arrays) > 1 else arrays[0][None]
                answers |= zip(together, first.function(stack, *first.settings), strict=True)
        return answers

    def _wait(self, stages: dict[int, Across]) -> Answers:
        self._waiting |= stages
        return {}

    def _meet(self) -> Answers:
        """Answers each waiting update from the rows of its own session."""
        meetings: dict[tuple[object, Callable[[list[Row]], Any]], list[int]] = {}
        for i, stage in self._waiting.items():
            meetings.setdefault((self._updates[i].step, stage.combine), []).append(i)
        answers: Answers = {}
        for (_, combine), members in meetings.items():
            # Sorted, so that the order of a request's names cannot change a bit.
            answers |= dict.fromkeys(members, combine(sorted(self._waiting[i].row for i in members)))
        self._waiting = {}
        return answers
