from typing import Any, Literal

from gradwire_workers.rules.named import Fraction
from gradwire_workers.rules.parts import Moments
from gradwire_workers.rules.rule import Memory, Name, Scalars
from gradwire_workers.rules.stages import Value


class QHAdam(Moments):
    """Adam with each moment mixed with the present gradient (Ma and Yarats 2019).

        θ = θ − η·((1 − ν1)·g + ν1·m / c1) / (√((1 − ν2)·g² + ν2·v / c2) + ε)

    m, v, c1 and c2 are Adam's. The paper suggests `nus` of 0.7 and 1.
    """

    names = (Name("qhadam", "Quasi-hyperbolic Adam", torch_optimizer={}),)

    nesterov: Literal[True] = True  # the numerator holds g as well as m
    nus: tuple[Fraction, Fraction] = (1.0, 1.0)

    def corrections(self, t: int, memory: Memory) -> tuple[float, float, float]:
        beta1, beta2 = self.betas
        nu1 = self.nus[0]
        return nu1 / (1 - beta1**t), 1 - nu1, 1 - beta2**t

    def scalars(self, t: int, lr: float, memory: Memory) -> Scalars:
        nu2 = self.nus[1]
        return super().scalars(t, lr, memory) | {
            "of_v": nu2,
            "of_square": (1 - nu2) * (1 - self.betas[1] ** t),
        }

    def step(self, h: Any, g: Value, m: Value, v: Value) -> Value:
        return super().step(h, g, m, h.of_v * v + h.of_square * g * g)
