"""An update with stages, as the things that a backend does for it in turn."""

from collections.abc import Generator
from types import SimpleNamespace
from typing import Any, NamedTuple

from gradwire_workers.backends import wrapper
from gradwire_workers.backends.kernels import Job, bare_job, wrapped_job
from gradwire_workers.backends.update import Update
from gradwire_workers.rules.stages import Across, AxisSums, Begin, Fused, Move, Norms, Stacked, Stages, Sums

# The cautious optimizers' authors bound the gain with this, for a step that nearly all goes uphill.
_LEAST_SHARE = 1e-3


class Launch(NamedTuple):
    job: Job


class Total(NamedTuple):
    """Is answered with the sum of each of the job's terms."""

    job: Job


Task = Launch | Total | Norms | AxisSums | Stacked | Across
Work = Generator[Task, Any]


def work_of(update: Update, xp: Any) -> Work:
    stages = _stages(update, xp)
    decayed = False
    moved = False
    answer = None
    while True:
        try:
            stage = stages.send(answer)
        except StopIteration:
            break
        answer = None
        match stage:
            case Begin():
                yield Launch(wrapped_job(update, Move(update.rule.update, *stage.arrays)))
                decayed = True
            case Move():
                yield from _move(update, stage, decayed)
                moved = True
            case Fused():
                yield Launch(bare_job(update, stage))
            case Sums():
                answer = yield Total(wrapped_job(update, stage))
            case Norms() | AxisSums() | Stacked() | Across():
                answer = yield stage
            case _:
                raise TypeError(f"`stages` yielded a {type(stage).__name__}, which is no stage")
    if update.average is not None and not moved:
        yield Launch(average_job(update))


def average_job(update: Update) -> Job:
    """Moves the average in a pass of its own."""
    stage = Fused(wrapper.average, update.average, update.parameter, average_share=update.average_share)
    return bare_job(update, stage)


def _stages(update: Update, xp: Any) -> Stages:
    rule = update.rule
    if rule.elementwise:
        yield Move(rule.update, *update.state)
    else:
        h = SimpleNamespace(**dict(zip(rule.scalar_names, update.scalars, strict=True)))
        yield from rule.stages(h, xp, update.parameter, *update.state)


def _move(update: Update, stage: Move, decayed: bool) -> Work:
    cautious = update.rule.is_cautious
    if cautious:
        count = Sums(stage.function, *stage.arrays, **stage.scalars)
        (descending,) = yield Total(wrapped_job(update, count, cautious=True))
        gain = 1 / max(descending / update.parameter.size, _LEAST_SHARE)
        stage = Move(stage.function, *stage.arrays, **stage.scalars, cautious_gain=gain)
    averaged = update.average is not None
    yield Launch(wrapped_job(update, stage, decayed=decayed, cautious=cautious, averaged=averaged))
