import math
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import Field

from gradwire_workers.rules.named import Decay
from gradwire_workers.rules.parts import Cautious
from gradwire_workers.rules.rule import Fill, Memory, Name, Scalars, Shape, Slot
from gradwire_workers.rules.stages import Across, Move, Norms, Row, Stages, Sums, Value
from gradwire_workers.runtime.schema import NonNegative, Positive


class Estimate(NamedTuple):
    """What all tensors share. Each keeps a copy, and that with the most `updates` is the latest."""

    updates: float
    d: float
    d_max: float
    numerator: float


class Prodigy(Cautious):
    """Adam that estimates its own rate d, from how far θ has come (Mishchenko and Defazio 2024).

        m = β1·m + (1 − β1)·d·g             v = β2·v + (1 − β2)·d²·g²
        s = β3·s + (d / d0)·d·η·g           r = β3·r + (d / d0)·d·η·Σ g·(θ0 − θ)
        d′ = max(d, d_coef·r / Σ |s|)       at most growth_rate·d, once d has left d0
        θ = θ − d·η·(m / (√v + d′·ε) + λ·θ)

    Leave η at 1. The sums run over all the tensors that a step gives to Prodigy, whatever their group, so
    those tensors share one d, which starts at `d0`. A checkpoint holds d as the second number of the state
    `estimate`. A `beta3` of null is √β2. `use_bias_correction` multiplies η by Adam's √c2 / c1.
    `safeguard_warmup` leaves η out of s.
    """

    names = (
        Name(
            "prodigy",
            "Adam that finds its own rate",
            authors={"step_count": "shared"},
            optax={"use_bias_correction": True},
        ),
    )
    elementwise = False

    lr: NonNegative = 1.0
    decoupled_weight_decay: bool = True
    betas: tuple[Decay, Decay] = (0.9, 0.999)
    beta3: Decay | None = None
    eps: Positive = 1e-8
    d0: Positive = 1e-6
    d_coef: Positive = 1.0
    growth_rate: Annotated[float, Field(ge=1)] | None = None
    use_bias_correction: bool = False
    safeguard_warmup: bool = False

    def state(self) -> dict[str, Fill]:
        return {"exp_avg": 0.0, "exp_avg_sq": 0.0, "s": 0.0, "p0": "parameter"}

    def slots(self, shape: Shape) -> dict[str, Slot]:
        return super().slots(shape) | {"estimate": Slot((len(Estimate._fields),), 0.0)}

    def scalars(self, t: int, lr: float, memory: Memory) -> Scalars:
        beta1, beta2 = self.betas
        if self.use_bias_correction:
            lr *= math.sqrt(1 - beta2**t) / (1 - beta1**t)
        beta3 = math.sqrt(beta2) if self.beta3 is None else self.beta3
        return {"lr": lr, "beta1": beta1, "beta2": beta2, "beta3": beta3}

    def stages(self, h: Any, xp: Any, p: Value, /, *state: Value) -> Stages:
        m, v, s, p0, stored = state
        before = Estimate(*(yield Across(max, *stored.tolist())))
        d = before.d or self.d0
        length = d * h.lr
        gain3 = d / self.d0 * (d if self.safeguard_warmup else length)
        progress, size = yield Sums(_terms, s, p0, gain3=gain3)
        progress, size = yield Across(_totals, d / self.d0 * length * progress, size)
        after = self._estimate(before, d, h.beta3 * before.numerator + progress, size)
        stored[...] = xp.asarray(after, stored.dtype)
        yield Norms(stored)  # This refuses an estimate that is not finite.
        yield Move(
            _move,
            m,
            v,
            s,
            shrink=1 - length * self.weight_decay,
            length=length,
            gain1=(1 - h.beta1) * d,
            gain2=(1 - h.beta2) * d * d,
            gain3=gain3,
            eps=after.d * self.eps,
        )

    def _estimate(self, before: Estimate, d: float, numerator: float, size: float) -> Estimate:
        d_max = max(before.d_max, d, self.d_coef * numerator / size if size else 0.0)
        at_start = math.isclose(d, self.d0, rel_tol=1e-7)  # The stored d may have been rounded to float32.
        d = d_max if at_start or self.growth_rate is None else min(d_max, d * self.growth_rate)
        return Estimate(before.updates + 1, d, d_max, numerator)


def _terms(h: Any, p: Value, g: Value, s: Value, p0: Value) -> tuple[Value, ...]:
    return g * (p0 - p), abs(h.beta3 * s + h.gain3 * g)


def _totals(rows: list[Row]) -> list[float]:
    # Not by `sum`, whose rounding depends on the version of Python.
    return np.cumsum(rows, axis=0)[-1].tolist()  # type: ignore[no-any-return]


def _move(h: Any, p: Value, g: Value, m: Value, v: Value, s: Value) -> tuple[Value, ...]:
    m = h.beta1 * m + h.gain1 * g
    v = h.beta2 * v + h.gain2 * g * g
    return p - h.length * (m / (np.sqrt(v) + h.eps)), m, v, h.beta3 * s + h.gain3 * g
