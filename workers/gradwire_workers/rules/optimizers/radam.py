import math
from typing import Annotated

from pydantic import Field

from gradwire_workers.rules.parts import Moments
from gradwire_workers.rules.rule import Memory, Name, Scalars
from gradwire_workers.runtime.schema import Positive


class RAdam(Moments):
    """Adam with its variance rectified (Liu et al. 2020). m, v, c1 and c2 are Adam's.

        ρ∞ = 2 / (1 − β2) − 1               ρ = ρ∞ − 2·t·β2^t / c2
        r = √((ρ − 4)·(ρ − 2)·ρ∞ / ((ρ∞ − 4)·(ρ∞ − 2)·ρ))
        θ = θ − η·r·(m / c1) / (√(v / c2) + ε)             if ρ > threshold
        θ = θ − η·m / c1                                   otherwise

    torch adds ε before correcting v (`eps_mode` hat).
    """

    names = (Name("radam", "Adam that needs no warm-up", torch={"eps_mode": "hat"}, optax={}),)

    eps: Positive = 1e-8
    threshold: Annotated[float, Field(ge=4)] = 5.0

    def scalars(self, t: int, lr: float, memory: Memory) -> Scalars:
        beta2 = self.betas[1]
        most = 2 / (1 - beta2) - 1
        rho = most - 2 * t * beta2**t / (1 - beta2**t)
        if rho <= self.threshold:  # These two scalars make the denominator 1.
            return super().scalars(t, lr, memory) | {"of_root": 0.0, "eps": 1.0}
        r = math.sqrt((rho - 4) * (rho - 2) * most / ((most - 4) * (most - 2) * rho))
        return super().scalars(t, lr * r, memory)
