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


def run(device: Device, updates: Sequence[Update]) -> list[bool]:
    """Applies the updates, and says for each whether its result is finite."""
    finite = [True] * len(updates)
    work = [work_of(update, device.xp) for update in updates]
    answers: Answers = {i: None for i, update in enumerate(updates) if update.gradient.size}
    waiting: dict[int, Across] = {}
    while answers:
        tasks: defaultdict[type, dict[int, Any]] = defaultdict(dict)
        for i, answer in answers.items():
            try:
                task = work[i].send(answer)
            except StopIteration:
                continue
            tasks[type(task)][i] = task
        waiting |= tasks[Across]
        answers = _norms(device, tasks[Norms]) | _totals(device, tasks[Total])
        for i, numbers in answers.items():
            finite[i] = all(map(math.isfinite, numbers))
        for i, ok in _launch(device, tasks[Launch]).items():
            finite[i] = ok
            answers[i] = None
        answers |= _axis_sums(device, tasks[AxisSums]) | _stacked(device, updates, tasks[Stacked])
        answers = {i: answer for i, answer in answers.items() if finite[i]}
        if not answers:  # Only now has every tensor arrived that is going to.
            answers = _meet(updates, waiting)
            waiting = {}
    return finite


def _launch(device: Device, tasks: dict[int, Launch]) -> Answers:
    return dict(zip(tasks, device.launch([task.job for task in tasks.values()], len(tasks)), strict=True))


def _totals(device: Device, tasks: dict[int, Total]) -> Answers:
    return dict(zip(tasks, device.totals([task.job for task in tasks.values()]), strict=True))


def _norms(device: Device, stages: dict[int, Norms]) -> Answers:
    squares = device.sum_squares([array for stage in stages.values() for array in stage.arrays])
    norms = map(math.sqrt, squares)
    return {i: list(islice(norms, len(stage.arrays))) for i, stage in stages.items()}


def _axis_sums(device: Device, stages: dict[int, AxisSums]) -> Answers:
    sums = iter(device.axis_sums([(stage.array, axis) for stage in stages.values() for axis in stage.axes]))
    return {i: list(islice(sums, len(stage.axes))) for i, stage in stages.items()}


def _stacked(device: Device, updates: Sequence[Update], stages: dict[int, Stacked]) -> Answers:
    # A stack holds one session's arrays, since its height can change the last bits.
    alike: dict[object, list[int]] = {}
    for i, stage in stages.items():
        array = stage.array
        key = (updates[i].step, stage.function, stage.settings, array.shape, array.dtype)
        alike.setdefault(key, []).append(i)
    answers: Answers = {}
    for members in alike.values():
        first = stages[members[0]]
        height = max(1, device.stack_elements // first.array.size)
        for together in batched(members, height, strict=False):
            arrays = [stages[i].array for i in together]
            stack = device.xp.stack(arrays) if len(arrays) > 1 else arrays[0][None]
            answers |= zip(together, first.function(stack, *first.settings), strict=True)
    return answers


def _meet(updates: Sequence[Update], waiting: dict[int, Across]) -> Answers:
    """Answers each waiting update from the rows of its own session."""
    meetings: dict[tuple[object, Callable[[list[Row]], Any]], list[int]] = {}
    for i, stage in waiting.items():
        meetings.setdefault((updates[i].step, stage.combine), []).append(i)
    answers: Answers = {}
    for (_, combine), members in meetings.items():
        # Sorted, so that the order of a request's names cannot change a bit.
        answers |= dict.fromkeys(members, combine(sorted(waiting[i].row for i in members)))
    return answers
