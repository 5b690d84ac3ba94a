import math
from typing import Any

import numpy as np

from gradwire_workers.rules.named import Decay, Length
from gradwire_workers.rules.parts import Cautious, ratio
from gradwire_workers.rules.rule import Memory, Name, Scalars
from gradwire_workers.rules.stages import Value
from gradwire_workers.runtime.schema import NonNegative


class AdEMAMix(Cautious):
    """Adam with a second, much slower momentum (Pagliardini et al. 2025). m, v, c1 and c2 are Adam's.

        s = β3·s + (1 − β3)·g
        θ = θ − η·(m / c1 + α·s) / (√(v / c2 + eps_root) + ε)

    Over `alpha_warmup` steps, α rises linearly from 0. Over `beta3_warmup` steps, the half-life of s rises
    linearly from that of m.
    """

    names = (Name("ademamix", "Adam with a fast and a slow momentum", authors={}, optax={"alpha": 5}),)

    decoupled_weight_decay: bool = True
    betas: tuple[Decay, Decay, Decay] = (0.9, 0.999, 0.9999)
    alpha: NonNegative = 2.0
    alpha_warmup: Length | None = None
    beta3_warmup: Length | None = None
    eps: NonNegative = 1e-8
    eps_root: NonNegative = 0.0

    def state(self) -> dict[str, float]:
        return {"exp_avg_fast": 0.0, "exp_avg_slow": 0.0, "exp_avg_sq": 0.0}

    def _beta3(self, t: int) -> float:
        beta1, _, beta3 = self.betas
        if not self.beta3_warmup or t >= self.beta3_warmup:
            return beta3
        share = t / self.beta3_warmup
        half_life = (1 - share) * _half_life(beta1) + share * _half_life(beta3)
        return math.pow(0.5, 1 / half_life) if half_life else 0.0

    def scalars(self, t: int, lr: float, memory: Memory) -> Scalars:
        beta1, beta2, _ = self.betas
        beta3 = self._beta3(t)
        alpha = self.alpha * min(1, t / (self.alpha_warmup or 1))
        return {
            "beta1": beta1,
            "gain1": 1 - beta1,
            "beta2": beta2,
            "gain2": 1 - beta2,
            "beta3": beta3,
            "gain3": 1 - beta3,
            "of_fast": lr / (1 - beta1**t),
            "of_slow": lr * alpha,
            "unbias": 1 / (1 - beta2**t),
            "eps": self.eps,
            "eps_root": self.eps_root,
        }

    def update(self, h: Any, p: Value, g: Value, /, *state: Value) -> tuple[Value, ...]:
        fast, slow, v = state
        fast = h.beta1 * fast + h.gain1 * g
        slow = h.beta3 * slow + h.gain3 * g
        v = h.beta2 * v + h.gain2 * g * g
        root = np.sqrt(h.unbias * v + h.eps_root) + h.eps
        return p - ratio(h.of_fast * fast + h.of_slow * slow, root, self.eps), fast, slow, v


def _half_life(beta: float) -> float:
    return math.log(0.5) / math.log(beta) if beta else 0.0
