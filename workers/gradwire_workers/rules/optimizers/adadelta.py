from typing import Any

import numpy as np

from gradwire_workers.rules.named import Fraction
from gradwire_workers.rules.parts import ratio
from gradwire_workers.rules.rule import Memory, Name, Rule, Scalars
from gradwire_workers.rules.stages import Value
from gradwire_workers.runtime.schema import NonNegative


class Adadelta(Rule):
    """Scales by the ratio of recent steps to recent gradients (Zeiler 2012).

        v = ρ·v + (1 − ρ)·g²
        d = g·√(u + ε) / √(v + ε)
        u = ρ·u + (1 − ρ)·d²
        θ = θ − η·d

    The libraries differ only in their defaults.
    """

    names = (
        Name(
            "adadelta",
            "Rates from the ratio of recent steps to recent gradients",
            torch={},
            optax={},
            keras={"lr": 1e-3, "rho": 0.95, "eps": 1e-7},
            ruder={},
        ),
    )

    lr: NonNegative = 1.0
    rho: Fraction = 0.9
    eps: NonNegative = 1e-6

    def state(self) -> dict[str, float]:
        return {"square_avg": 0.0, "acc_delta": 0.0}

    def scalars(self, t: int, lr: float, memory: Memory) -> Scalars:
        return {"lr": lr, "rho": self.rho, "gain": 1 - self.rho, "eps": self.eps}

    def update(self, h: Any, p: Value, g: Value, /, *state: Value) -> tuple[Value, ...]:
        v, u = state
        v = h.rho * v + h.gain * g * g
        d = ratio(g * np.sqrt(u + h.eps), np.sqrt(v + h.eps), self.eps)
        return p - h.lr * d, v, h.rho * u + h.gain * d * d
