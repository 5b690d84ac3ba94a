"""The learning-rate schedules."""

import math
from bisect import bisect_right
from collections.abc import Mapping
from itertools import pairwise
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from gradwire_workers.rules.named import Decay, Fraction, Length
from gradwire_workers.rules.rule import Rule
from gradwire_workers.rules.schedule_base import Schedule
from gradwire_workers.runtime.schema import Count, NonNegative, Positive


def _cosine(share: float) -> float:
    """Falls from 1 to 0 as `share` goes from 0 to 1."""
    return (1 + math.cos(math.pi * share)) / 2


class Constant(Schedule):
    """No change but the warm-up.

    1
    """

    names = ("constant",)

    def curve(self, k: int, memory: Mapping[str, float]) -> float:
        return 1.0


class Exponential(Schedule):
    """Multiplies by `rate` every `every` steps, smoothly.

        rate ^ ((k − delay) / every)

    The factor is 1 until `delay` and stops at `end`; `staircase` rounds the exponent down. These are torch's
    ExponentialLR, optax's exponential_decay and Keras's ExponentialDecay.
    """

    names = ("exponential",)

    rate: Positive
    every: Length = 1
    staircase: bool = False
    delay: Count = 0
    end: NonNegative | None = None

    def curve(self, k: int, memory: Mapping[str, float]) -> float:
        k = max(0, k - self.delay)
        exponent = k // self.every if self.staircase else k / self.every
        if self.end and self.rate != 1:
            # Bounding the exponent instead of the factor spares a growing rate its overflow.
            exponent = min(exponent, math.log(self.end, self.rate))
        return math.pow(self.rate, exponent)


class Step(Exponential):
    """Multiplies by `rate` once in `every` steps.

        rate ^ ⌊(k − delay) / every⌋

    This is `exponential` with `staircase`, and torch's StepLR.
    """

    names = ("step",)

    staircase: bool = True


class Piecewise(Schedule):
    """Multiplies by the next of `factors` at each of `boundaries`.

        product of factors[i] over all boundaries[i] ≤ k

    Give one factor for all boundaries, as in torch's MultiStepLR, or one for each, as in optax's
    piecewise_constant_schedule. Keras's PiecewiseConstantDecay switches a step later, so add 1 to its
    boundaries.
    """

    names = ("piecewise",)

    boundaries: tuple[Count, ...] = Field(min_length=1, max_length=1000)
    factors: tuple[NonNegative, ...] = (0.1,)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if any(later <= earlier for earlier, later in pairwise(self.boundaries)):
            raise ValueError("boundaries must increase")
        if len(self.factors) not in (1, len(self.boundaries)):
            raise ValueError("factors needs one number, or one for each boundary")
        return self

    def curve(self, k: int, memory: Mapping[str, float]) -> float:
        passed = bisect_right(self.boundaries, k)
        factors = self.factors * passed if len(self.factors) == 1 else self.factors[:passed]
        return math.prod(factors, start=1.0)


class Polynomial(Schedule):
    """Moves from 1 to `end` in `steps` steps, then holds.

        end + (1 − end) · (1 − (k − delay) / steps) ^ power

    These are torch's PolynomialLR, optax's linear_schedule and polynomial_schedule, and Keras's
    PolynomialDecay. With Keras's `cycle` it does not hold: once k passes `steps`, the formula uses the next
    multiple of `steps`.
    """

    names = ("linear", "polynomial")

    steps: Length
    power: Positive = 1.0
    end: NonNegative = 0.0
    delay: Count = 0
    cycle: bool = False

    def curve(self, k: int, memory: Mapping[str, float]) -> float:
        k = max(0, k - self.delay)
        steps = self.steps * max(1, math.ceil(k / self.steps)) if self.cycle else self.steps
        return self.end + (1 - self.end) * math.pow(1 - min(1, k / steps), self.power)


class InverseTime(Schedule):
    """Darken and Moody's search-then-converge.

        1 / (1 + rate · k / every)

    `staircase` rounds k / every down. This is Keras's InverseTimeDecay.
    """

    names = ("inverse_time",)

    rate: NonNegative = 1.0
    every: Length = 1
    staircase: bool = False

    def curve(self, k: int, memory: Mapping[str, float]) -> float:
        return 1 / (1 + self.rate * (k // self.every if self.staircase else k / self.every))


class Cosine(Schedule):
    """Half a cosine wave from 1 to `end` in `steps` steps.

        end + (1 − end) · ((1 + cos(π · k / steps)) / 2) ^ power

    It then holds, as optax's cosine_decay_schedule and Keras's CosineDecay do; with `hold` false it rises
    again, as torch's CosineAnnealingLR does. `steps` leaves out the warm-up, which optax's `decay_steps`
    includes.
    """

    names = ("cosine",)

    steps: Length
    end: NonNegative = 0.0
    power: Positive = 1.0
    hold: bool = True

    def curve(self, k: int, memory: Mapping[str, float]) -> float:
        share = min(1, k / self.steps) if self.hold else k / self.steps
        return self.end + (1 - self.end) * math.pow(_cosine(share), self.power)


class Restarts(Schedule):
    """Cosine decay with warm restarts (SGDR).

        end + (1 − end) · peak_decay ^ i · (1 + cos(π · share)) / 2

    Periods are counted from i = 0, and period i lasts steps · growth ^ i. `share` is the part of the present
    period that has passed. These are torch's CosineAnnealingWarmRestarts and Keras's CosineDecayRestarts.
    Keras's default for `growth` is 2.
    """

    names = ("restarts",)

    steps: Length
    growth: Annotated[float, Field(ge=1, le=1000)] = 1.0
    peak_decay: Positive = 1.0
    end: NonNegative = 0.0

    def _start(self, period: int) -> float:
        if self.growth == 1:
            return self.steps * period
        return self.steps * (self.growth**period - 1) / (self.growth - 1)

    def curve(self, k: int, memory: Mapping[str, float]) -> float:
        # A search, since a logarithm can round to the wrong side of a restart.
        beyond = 1
        while self._start(beyond) <= k:
            beyond *= 2
        period = bisect_right(range(beyond), float(k), key=self._start) - 1
        share = (k - self._start(period)) / (self.steps * self.growth**period)
        return self.end + (1 - self.end) * self.peak_decay**period * _cosine(share)


class OneCycle(Schedule):
    """Smith's one-cycle policy, which peaks at the group's rate.

        1 / div_factor  →  1  →  1 / (div_factor · final_div_factor)

    The rise takes `pct_start` of `steps`. With `three_phase`, the factor returns to its first value before it
    falls to its last. That return ends at `pct_final` of `steps`, and by default takes as long as the rise.
    Momentum, or β1, moves the other way, between `max_momentum` and `base_momentum`.

    This is torch's OneCycleLR, except that it holds after the end. optax's one-cycle schedules reach each
    point a step later: for those, set `late` to true and `cycle_momentum` to false.
    """

    names = ("one_cycle",)

    steps: Length
    pct_start: Fraction = 0.3
    pct_final: Fraction | None = None
    div_factor: Positive = 25.0
    final_div_factor: Positive = 1e4
    anneal_strategy: Literal["cos", "linear"] = "cos"
    three_phase: bool = False
    late: bool = False
    cycle_momentum: bool = True
    base_momentum: Decay = 0.85
    max_momentum: Decay = 0.95

    def _between(self, k: int, first: float, peak: float, last: float) -> float:
        """The value at step `k` of a quantity that goes through these three."""

        def at(share: float) -> float:
            return int(share * self.steps) if self.late else share * self.steps - 1

        points = [(0.0, first), (at(self.pct_start), peak), (at(1), last)]
        if self.three_phase:
            back = 2 * at(self.pct_start) if self.pct_final is None else at(self.pct_final)
            points.insert(2, (back, first))
        for (start, before), (stop, after) in pairwise(points):
            if start <= k < stop:
                share = (k - start) / (stop - start)
                left = _cosine(share) if self.anneal_strategy == "cos" else 1 - share
                return after + (before - after) * left
        return last

    def curve(self, k: int, memory: Mapping[str, float]) -> float:
        return self._between(k, 1 / self.div_factor, 1.0, 1 / self.div_factor / self.final_div_factor)

    def adjust(self, rule: Rule, k: int) -> Rule:
        if not self.cycle_momentum:
            return rule
        k = max(0, k - self.warmup_steps)
        momentum = self._between(k, self.max_momentum, self.base_momentum, self.max_momentum)
        if betas := getattr(rule, "betas", None):
            return rule.changed({"betas": (momentum, *betas[1:])})
        return rule.changed({"momentum": momentum}) if hasattr(rule, "momentum") else rule


class Plateau(Schedule):
    """Multiplies by `rate` whenever a posted `metric` has stopped improving.

        max(end, rate ^ reductions)

    A reduction comes once more than `patience` values in a row fail to beat the best by `threshold`; the next
    `cooldown` values do not count. This is torch's ReduceLROnPlateau. optax's reduce_on_plateau and Keras's
    callback act one value sooner, so take 1 from their patience; Keras's threshold is `abs`.
    """

    names = ("plateau",)

    metric: str = Field("loss", min_length=1, max_length=256)
    mode: Literal["min", "max"] = "min"
    rate: Annotated[float, Field(gt=0, lt=1)] = 0.1
    patience: Count = 10
    threshold: NonNegative = 1e-4
    threshold_mode: Literal["rel", "abs"] = "rel"
    cooldown: Count = 0
    end: Fraction = 0.0

    def curve(self, k: int, memory: Mapping[str, float]) -> float:
        return max(self.end, math.pow(self.rate, memory.get("reductions", 0)))

    def _improves(self, value: float, best: float) -> bool:
        margin = self.threshold * best if self.threshold_mode == "rel" else self.threshold
        return value < best - margin if self.mode == "min" else value > best + margin

    def observe(self, memory: Mapping[str, float], metrics: Mapping[str, float | None]) -> dict[str, float]:
        if self.metric not in metrics:
            return dict(memory)
        value = metrics[self.metric]
        after = {"reductions": 0.0, "stalled": 0.0, "cooling": 0.0, **memory}
        after["stalled"] += 1
        if value is not None and ("best" not in after or self._improves(value, after["best"])):
            after.update(best=float(value), stalled=0.0)
        if after["cooling"]:
            after.update(cooling=after["cooling"] - 1, stalled=0.0)
        if after["stalled"] > self.patience:
            after.update(reductions=after["reductions"] + 1, cooling=float(self.cooldown), stalled=0.0)
        return after
