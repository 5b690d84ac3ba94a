from typing import Any

from gradwire_workers.rules.parts import Moments
from gradwire_workers.rules.rule import Memory, Name, Scalars
from gradwire_workers.rules.stages import Value
from gradwire_workers.runtime.schema import NonNegative


class AdaBelief(Moments):
    """Adam with the variance of the gradient about its mean (Zhuang et al. 2020).

        v = β2·v + (1 − β2)·(g − m)² + eps_root
        θ = θ − η·(m / c1) / (√(v / c2) + ε)

    m, c1 and c2 are Adam's.
    """

    names = (Name("adabelief", "Adam with the variance about the mean", optax={}),)

    decoupled_weight_decay: bool = True
    eps: NonNegative = 1e-16
    eps_root: NonNegative = 1e-16

    def scalars(self, t: int, lr: float, memory: Memory) -> Scalars:
        return super().scalars(t, lr, memory) | {"eps_root": 0.0, "floor": self.eps_root}

    def second_moment(self, h: Any, g: Value, m: Value, v: Value) -> Value:
        return super().second_moment(h, g - m, m, v) + h.floor
