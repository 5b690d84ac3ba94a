"""What is mixed into a plug-in's rule, so that its faults are refusals that name it."""

from typing import Any

from gradwire_workers.rules.rule import Progress, Rule, Shape, Slot
from gradwire_workers.rules.stages import Stages, Value
from gradwire_workers.runtime.plugins import STAMP, blamed


def guarded(kind: type[Rule]) -> type[Rule]:
    if issubclass(kind, _Guarded):
        return kind
    fixed = (*kind.fixed, STAMP) if STAMP in kind.model_fields else kind.fixed
    attributes = {"__doc__": kind.__doc__, "__module__": __name__, "fixed": fixed}
    return type(kind.__name__, (_Guarded, kind), attributes)


class _Guarded:
    """The functions that are traced need no guard here: the backends have one."""

    def slots(self: Any, shape: Shape) -> dict[str, Slot]:
        with blamed(self):
            slots: dict[str, Slot] = super().slots(shape)  # type: ignore[misc]
            for name in slots:
                if not name.isidentifier():
                    raise ValueError(f"{name!r} cannot name state; use letters, digits and underscores")
            return slots

    def plan(self: Any, progress: Progress, step: int, lr: float) -> tuple[tuple[float, ...], Progress]:
        with blamed(self):
            scalars, after = super().plan(progress, step, lr)  # type: ignore[misc]
            if len(scalars) != len(self.scalar_names):
                raise ValueError("`scalars` must give the same names at every step")
            # The log takes only plain floats, and a NumPy float32 is none.
            memory = tuple((name, float(value)) for name, value in after.memory)
            return tuple(map(float, scalars)), Progress(after.steps, memory)

    def stages(self, h: Any, xp: Any, p: Value, /, *state: Value) -> Stages:
        with blamed(self):
            yield from super().stages(h, xp, p, *state)  # type: ignore[misc]
