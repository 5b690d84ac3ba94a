import math
from typing import Literal

from gradwire_workers.rules.parts import Moments
from gradwire_workers.rules.rule import Memory, Name
from gradwire_workers.runtime.schema import NonNegative


class Nadam(Moments):
    """Adam with Nesterov momentum (Dozat 2016). m, v, c1 and c2 are Adam's.

        μ(t) = β1·(1 − 0.96^(momentum_decay·t) / 2)        P = μ(1)·…·μ(t)
        n = μ(t + 1)·m / (1 − P·μ(t + 1)) + (1 − μ(t))·g / (1 − P)
        θ = θ − η·n / (√(v / c2) + ε)

    torch and Keras use this formula (`momentum_mode` scheduled), and Keras's `momentum_decay` is 1. optax
    keeps μ at β1 (constant). Ruder has n = (β1·m + (1 − β1)·g) / c1 (simple).
    """

    names = (
        Name(
            "nadam",
            "Adam with Nesterov momentum",
            torch={},
            optax={"momentum_mode": "constant"},
            keras={"lr": 1e-3, "eps": 1e-7, "momentum_decay": 1},
            ruder={"lr": 1e-3, "momentum_mode": "simple"},
        ),
        Name(
            "nadamw",
            "Nadam with decoupled weight decay",
            optax={"momentum_mode": "constant", "weight_decay": 1e-4, "decoupled_weight_decay": True},
        ),
    )

    lr: NonNegative = 2e-3
    nesterov: Literal[True] = True
    momentum_mode: Literal["scheduled", "constant", "simple"] = "scheduled"
    momentum_decay: NonNegative = 4e-3

    def _mu(self, t: int) -> float:
        return self.betas[0] * (1 - math.pow(0.96, t * self.momentum_decay) / 2)

    def _product(self, t: int, memory: Memory) -> float:
        product = memory.get("mu_product", 1.0)
        first = t
        if self.step_count == "shared":
            # The product also runs over the steps at which this tensor had no gradient.
            first = int(memory.get("mu_step", 0)) + 1
            memory["mu_step"] = float(t)
        for step in range(first, t + 1):
            product *= self._mu(step)
            if 1 - product == 1:  # It is too small to matter, and only shrinks from here.
                break
        memory["mu_product"] = product
        return product

    def corrections(self, t: int, memory: Memory) -> tuple[float, float, float]:
        of_m, of_g, c2 = super().corrections(t, memory)
        if self.momentum_mode == "simple":
            of_m = self.betas[0] / (1 - self.betas[0] ** t)
        elif self.momentum_mode == "scheduled":
            product = self._product(t, memory)
            ahead = self._mu(t + 1)
            of_m = ahead / (1 - product * ahead)
            of_g = (1 - self._mu(t)) / (1 - product)
        return of_m, of_g, c2
