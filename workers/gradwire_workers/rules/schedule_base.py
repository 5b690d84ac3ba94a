"""The base of every learning-rate schedule."""

import math
from collections.abc import Mapping
from typing import ClassVar

from pydantic import Field

from gradwire.errors import Invalid
from gradwire_workers.rules.named import Named
from gradwire_workers.rules.rule import Rule
from gradwire_workers.runtime.schema import Count, NonNegative


class Schedule(Named):
    """A factor on each group's rate, as a function of the number k of steps already taken."""

    names: ClassVar[tuple[str, ...]]

    warmup_steps: Count = Field(
        0, description="Steps of a straight rise to the schedule's first factor, before its k starts from 0."
    )
    warmup_start: NonNegative = Field(0.0, description="The factor of the warm-up's first step.")

    def curve(self, k: int, memory: Mapping[str, float]) -> float:
        """The factor `k` steps after the warm-up."""
        raise NotImplementedError

    def factor(self, k: int, memory: Mapping[str, float]) -> float:
        try:
            factor = self.curve(max(0, k - self.warmup_steps), memory)
        except OverflowError:
            factor = math.inf
        if not math.isfinite(factor):
            raise Invalid(f"schedule: the factor of {self.name} overflows after {k} steps")
        if k < self.warmup_steps:
            return self.warmup_start + (factor - self.warmup_start) * (k / self.warmup_steps)
        return factor

    def observe(self, memory: Mapping[str, float], metrics: Mapping[str, float | None]) -> dict[str, float]:
        """The schedule's memory once `metrics` were posted. None stands for a value that was not finite."""
        return dict(memory)

    def adjust(self, rule: Rule, k: int) -> Rule:
        """The rule to use after `k` steps."""
        return rule
