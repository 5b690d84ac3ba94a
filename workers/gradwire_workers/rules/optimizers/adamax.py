from typing import Any, Literal

import numpy as np

from gradwire_workers.rules.named import Decay
from gradwire_workers.rules.parts import Cautious, ratio
from gradwire_workers.rules.rule import Memory, Name, Scalars
from gradwire_workers.rules.stages import Value
from gradwire_workers.runtime.schema import NonNegative


class Adamax(Cautious):
    """Adam with the infinity norm (Kingma and Ba 2015).

        m = β1·m + (1 − β1)·g
        u = max(β2·u, |g| + ε)
        θ = θ − η / (1 − β1^t) · m / u

    Keras leaves ε out of u and divides by u + ε (`eps_mode` outside). Ruder has no ε; an element that has
    had no gradient yet stays where it is.
    """

    names = (
        Name(
            "adamax",
            "Adam with the infinity norm",
            torch={},
            optax={},
            keras={"lr": 1e-3, "eps": 1e-7, "eps_mode": "outside"},
            ruder={"eps": 0},
        ),
        Name(
            "adamaxw",
            "Adamax with decoupled weight decay",
            optax={"weight_decay": 1e-4, "decoupled_weight_decay": True},
        ),
    )

    lr: NonNegative = 2e-3
    betas: tuple[Decay, Decay] = (0.9, 0.999)
    eps: NonNegative = 1e-8
    eps_mode: Literal["inside", "outside"] = "inside"

    def state(self) -> dict[str, float]:
        return {"exp_avg": 0.0, "exp_inf": 0.0}

    def scalars(self, t: int, lr: float, memory: Memory) -> Scalars:
        beta1, beta2 = self.betas
        return {"lr": lr / (1 - beta1**t), "beta1": beta1, "gain": 1 - beta1, "beta2": beta2, "eps": self.eps}

    def update(self, h: Any, p: Value, g: Value, /, *state: Value) -> tuple[Value, ...]:
        m, u = state
        inside = self.eps_mode == "inside"
        m = h.beta1 * m + h.gain * g
        u = np.maximum(h.beta2 * u, abs(g) + h.eps if inside else abs(g))
        return p - h.lr * ratio(m, u if inside else u + h.eps, self.eps), m, u
