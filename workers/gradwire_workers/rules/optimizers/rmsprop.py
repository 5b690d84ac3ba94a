from typing import Any, Literal, Self

import numpy as np
from pydantic import model_validator

from gradwire_workers.rules.named import Fraction
from gradwire_workers.rules.parts import Accumulating, HeavyBall, ratio, root
from gradwire_workers.rules.rule import Memory, Name, Scalars
from gradwire_workers.rules.stages import Value
from gradwire_workers.runtime.schema import NonNegative


class RMSprop(HeavyBall, Accumulating):
    """Divides by the root of recent squared gradients (Tieleman and Hinton 2012; centered: Graves 2013).

        v = α·v + (1 − α)·g²
        a = α·a + (1 − α)·g                 if centered; max(v − a², 0) then replaces v below
        b = momentum·b + g / (√v + ε)
        θ = θ − η·b

    optax, Keras and Ruder divide by √(v + ε) (`eps_mode` inside), and keep η inside the buffer
    (`lr_in_buffer`). `bias_correction` divides v and a by 1 − α^t. The libraries do not clamp v − a², which
    rounding makes negative under a steady gradient; where they give NaN, this rule goes on.
    """

    names = (
        Name(
            "rmsprop",
            "Rates from recent squared gradients",
            torch={},
            optax={"alpha": 0.9, "eps_mode": "inside", "lr_in_buffer": True},
            keras={"lr": 1e-3, "alpha": 0.9, "eps": 1e-7, "eps_mode": "inside", "lr_in_buffer": True},
            ruder={"lr": 1e-3, "alpha": 0.9, "eps_mode": "inside", "lr_in_buffer": True},
        ),
    )

    lr: NonNegative = 0.01
    alpha: Fraction = 0.99
    eps: NonNegative = 1e-8
    eps_mode: Literal["outside", "inside"] = "outside"
    centered: bool = False
    bias_correction: bool = False

    @model_validator(mode="after")
    def _check_correction(self) -> Self:
        if self.bias_correction and self.alpha == 1:
            raise ValueError("bias_correction needs an alpha below 1")
        return self

    def state(self) -> dict[str, float]:
        return {"square_avg": self.start, **({"grad_avg": 0.0} if self.centered else {}), **super().state()}

    def scalars(self, t: int, lr: float, memory: Memory) -> Scalars:
        unbias = 1 / (1 - self.alpha**t) if self.bias_correction else 1.0
        own = {"alpha": self.alpha, "share": 1 - self.alpha, "eps": self.eps, "unbias": unbias}
        return super().scalars(t, lr, memory) | own

    def update(self, h: Any, p: Value, g: Value, /, *state: Value) -> tuple[Value, ...]:
        averages = [h.alpha * state[0] + h.share * g * g]
        if self.centered:
            averages.append(h.alpha * state[1] + h.share * g)
        v, *mean = [h.unbias * average for average in averages] if self.bias_correction else averages
        if self.centered:
            v = np.maximum(v - mean[0] * mean[0], 0)
        direction = ratio(g, root(h, v, self.eps_mode), self.eps)
        p, *buffer = self.with_momentum(h, p, direction, *state[len(averages) :])
        return p, *averages, *buffer
