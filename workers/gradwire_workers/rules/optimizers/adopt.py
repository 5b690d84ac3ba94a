import math
from typing import Any

import numpy as np

from gradwire_workers.rules.named import Decay
from gradwire_workers.rules.parts import Cautious
from gradwire_workers.rules.rule import Memory, Name, Scalars
from gradwire_workers.rules.stages import Value
from gradwire_workers.runtime.schema import NonNegative, Positive


class ADOPT(Cautious):
    """Adam that divides by the previous v, and does so before the momentum (Taniguchi et al. 2024).

        n = g / max(√v, ε), clipped to ±(t − 1)^clip_power
        m = β1·m + (1 − β1)·n
        θ = θ − η·m                         with nesterov: θ − η·(β1·m + (1 − β1)·n)
        v = β2·v + (1 − β2)·g²

    A tensor's first update only sets v to g². A `clip_power` of null turns the clipping off.
    """

    names = (Name("adopt", "Adam that converges with any β2", authors={}, optax={}),)

    betas: tuple[Decay, Decay] = (0.9, 0.9999)
    eps: Positive = 1e-6
    clip_power: NonNegative | None = 0.25
    nesterov: bool = False

    def state(self) -> dict[str, float]:
        return {"exp_avg": 0.0, "exp_avg_sq": 0.0}

    def scalars(self, t: int, lr: float, memory: Memory) -> Scalars:
        beta1, beta2 = self.betas
        if not memory.get("begun"):  # With these, the update only sets v.
            lr = 0.0
            beta1 = 1.0
            beta2 = 0.0
        memory["begun"] = 1.0
        return {
            "shrink": 1 - lr * self.weight_decay,
            "lr": lr,
            "beta1": beta1,
            "gain1": 1 - beta1,
            "beta2": beta2,
            "gain2": 1 - beta2,
            "eps": self.eps,
            "most": math.pow(t - 1, self.clip_power or 0),
        }

    def update(self, h: Any, p: Value, g: Value, /, *state: Value) -> tuple[Value, ...]:
        m, v = state
        n = g / np.maximum(np.sqrt(v), h.eps)
        if self.clip_power is not None:
            n = np.minimum(np.maximum(n, -h.most), h.most)
        m = h.beta1 * m + h.gain1 * n
        direction = h.beta1 * m + h.gain1 * n if self.nesterov else m
        return p - h.lr * direction, m, h.beta2 * v + h.gain2 * g * g
