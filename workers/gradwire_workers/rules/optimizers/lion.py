from typing import Any

import numpy as np

from gradwire_workers.rules.named import Decay
from gradwire_workers.rules.parts import Cautious
from gradwire_workers.rules.rule import Memory, Name, Scalars
from gradwire_workers.rules.stages import Value


class Lion(Cautious):
    """Steps by the sign of a momentum (Chen et al. 2023).

        θ = θ − η·sign(β1·m + (1 − β1)·g)
        m = β2·m + (1 − β2)·g

    The libraries differ only in their defaults.
    """

    names = (Name("lion", "Steps by the sign of a momentum", optax={"weight_decay": 1e-3}, keras={}),)

    decoupled_weight_decay: bool = True
    betas: tuple[Decay, Decay] = (0.9, 0.99)

    def state(self) -> dict[str, float]:
        return {"exp_avg": 0.0}

    def scalars(self, t: int, lr: float, memory: Memory) -> Scalars:
        beta1, beta2 = self.betas
        return {"lr": lr, "beta1": beta1, "gain1": 1 - beta1, "beta2": beta2, "gain2": 1 - beta2}

    def update(self, h: Any, p: Value, g: Value, /, *state: Value) -> tuple[Value, ...]:
        (m,) = state
        return p - h.lr * np.sign(h.beta1 * m + h.gain1 * g), h.beta2 * m + h.gain2 * g
