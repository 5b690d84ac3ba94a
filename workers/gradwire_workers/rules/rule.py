"""The base of every update rule."""

import math
from collections.abc import Mapping
from functools import cache, cached_property
from typing import Any, ClassVar, Literal, NamedTuple, Self

import msgspec
from pydantic import Field

from gradwire.errors import Invalid
from gradwire_workers.rules import spellings
from gradwire_workers.rules.named import Named
from gradwire_workers.rules.stages import Stages, Value
from gradwire_workers.runtime.schema import NonNegative

Memory = dict[str, float]
Scalars = dict[str, float]
Shape = tuple[int, ...]
Fill = float | Literal["parameter"]  # a number for every element, or a copy of the parameter


class Slot(NamedTuple):
    """One array of a tensor's optimizer state, and the value that it starts at."""

    shape: Shape
    fill: Fill


class Progress(msgspec.Struct, frozen=True):
    """The part of a tensor's optimizer state that lives on the host."""

    steps: int = 0
    memory: tuple[tuple[str, float], ...] = ()


class Name:
    """A name of a rule, and what each preset sets differently from the class. The first is the default."""

    def __init__(self, name: str, summary: str, /, **presets: dict[str, Any]) -> None:
        self.name = name
        self.summary = summary
        self.presets = presets or {"default": {}}


class Rule(Named):
    """A rule is its settings, the state it needs, the scalars of each update, and `update`."""

    names: ClassVar[tuple[Name, ...]]
    elementwise: ClassVar[bool] = True
    # Such a rule keeps `gradient_sum`. Before a stale step, the session fills its `backlog` with the growth
    # of that sum since the step's base, and `update` sets it back to zero.
    delay_tolerant: ClassVar[bool] = False
    averages: ClassVar[bool] = False  # The weights to evaluate are not those that take the gradients.
    fixed: ClassVar[tuple[str, ...]] = ("name", "preset")

    preset: str = Field(description="Whose formula and defaults fill the settings that were not given.")
    lr: NonNegative = Field(1e-3, description="The learning rate η, before any schedule.")
    weight_decay: NonNegative = Field(0.0, description="The weight decay λ.")
    decoupled_weight_decay: bool = Field(
        False, description="Multiplies θ by 1 − ηλ before the update, instead of adding λθ to g."
    )
    maximize: bool = Field(False, description="Negates g before weight decay.")
    step_count: Literal["per_tensor", "shared"] = Field(
        "per_tensor", description="Whether t counts the updates of each tensor or the steps of the session."
    )
    clip_eps: NonNegative = Field(0.0, description="Added to the norm that norm clipping divides by.")

    def state(self) -> Mapping[str, Fill]:
        """The arrays that `update` takes after the gradient, with the value that each starts at."""
        return {}

    def scalars(self, t: int, lr: float, memory: Memory) -> Scalars:
        """The numbers that update `t` reads from `h`. Their names may not depend on the arguments."""
        raise NotImplementedError

    def update(self, h: Any, p: Value, g: Value, /, *state: Value) -> tuple[Value, ...]:
        """The new parameter and state, in elementwise NumPy arithmetic.

        It is traced once for each `form`, so it may branch on a switch or on whether a number is zero,
        and must take the numbers themselves from `h`.
        """
        raise NotImplementedError

    def stages(self, h: Any, xp: Any, p: Value, /, *state: Value) -> Stages:
        """The whole update of a rule that is not `elementwise`."""
        raise NotImplementedError

    def decay(self, h: Any, p: Value, g: Value) -> tuple[Value, Value]:
        """The parameter and gradient after weight decay."""
        if not self.weight_decay:
            return p, g
        return (h.shrink * p, g) if self.decoupled_weight_decay else (p, g + h.weight_decay * p)

    def evaluation(self, memory: Memory, p: Value, /, *state: Value) -> Value:
        """The weights to evaluate, for a rule that `averages`. It takes whole arrays, and changes none."""
        raise NotImplementedError

    @property
    def is_cautious(self) -> bool:
        return False

    @cached_property
    def has_stages(self) -> bool:
        """Whether an update takes more than one pass, and so needs the whole tensor."""
        return not self.elementwise or self.is_cautious

    @property
    def exact(self) -> bool:
        """Whether every backend gives the same bits."""
        return True

    def slots(self, shape: Shape) -> dict[str, Slot]:
        """The state of a parameter of this shape, in the order that `update` takes it."""
        return {name: Slot(shape, fill) for name, fill in self.state().items()}

    def plan(self, progress: Progress, step: int, lr: float) -> tuple[tuple[float, ...], Progress]:
        """The scalars of a tensor's next update, which is the session's `step`, and its progress after it."""
        steps = progress.steps + 1
        memory = dict(progress.memory)
        try:
            scalars = self._all_scalars(step if self.step_count == "shared" else steps, lr, memory)
            values = tuple(scalars.values())
            finite = math.isfinite(sum(memory.values(), sum(values)))
        except ArithmeticError:
            finite = False
        if not finite:
            raise Invalid(f"optimizer: these settings of {self.name} give no finite update at lr {lr:g}")
        return values, Progress(steps, tuple(sorted(memory.items())) if memory else ())

    def _all_scalars(self, t: int, lr: float, memory: Memory) -> Scalars:
        decay = self.weight_decay
        return {"weight_decay": decay, "shrink": 1 - lr * decay, **self.scalars(t, lr, memory)}

    @cached_property
    def key(self) -> str:
        """The settings as canonical JSON."""
        return msgspec.json.encode(self.settings(), order="sorted").decode()

    @cached_property
    def scalar_names(self) -> tuple[str, ...]:
        return tuple(self._all_scalars(1, 0.0, {}))

    @cached_property
    def form(self) -> str:
        """All that `update` may branch on: rules of one form share their kernels."""
        settings = (getattr(self, name) for name in self.__pydantic_fields__ if name not in _NOT_FORM)
        return repr((_identity(type(self)), self.exact, *map(_switch, settings)))

    def respelled(self, overrides: Mapping[str, Any], where: str = "optimizer") -> dict[str, Any]:
        """Overrides in our names, whichever of its preset's names they have."""
        return spellings.respelled(overrides, vars(self), where)

    def changed(self, overrides: Mapping[str, Any], where: str = "optimizer") -> Self:
        """This rule with some hyperparameters replaced."""
        if not overrides:
            return self
        settings = {name: getattr(self, name) for name in self.__pydantic_fields__}
        rule = self.parse({**settings, **self.respelled(overrides, where)}, where)
        for name in self.fixed:
            if str(getattr(rule, name)).lower() != str(settings[name]).lower():
                raise Invalid(f"{where}.{name}: cannot change from {settings[name]!r}; fork the session")
        if rule.name != self.name or rule.preset != self.preset:
            return self.changed({**overrides, "name": self.name, "preset": self.preset}, where)
        return rule


_NOT_FORM = frozenset(("name", "preset", "lr", "step_count", "clip_eps"))


@cache
def _identity(kind: type) -> int:
    """Tells a class from a later one of its name. The cache keeps it alive, so its id is never reused."""
    return id(kind)


def _switch(value: object) -> object:
    if isinstance(value, tuple):
        return tuple(map(_switch, value))
    return bool(value) if type(value) in (int, float) else value
