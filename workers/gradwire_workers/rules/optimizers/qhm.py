from typing import Any

from gradwire_workers.rules.named import Fraction
from gradwire_workers.rules.parts import Cautious
from gradwire_workers.rules.rule import Memory, Name, Scalars
from gradwire_workers.rules.stages import Value


class QHM(Cautious):
    """Quasi-hyperbolic momentum: a mix of the gradient and its average (Ma and Yarats 2019).

        m = momentum·m + (1 − momentum)·g
        θ = θ − η·((1 − ν)·g + ν·m)

    The paper suggests a momentum of 0.999.
    """

    names = (Name("qhm", "Quasi-hyperbolic momentum", torch_optimizer={}),)

    momentum: Fraction = 0.0
    nu: Fraction = 0.7

    def state(self) -> dict[str, float]:
        return {"momentum_buffer": 0.0}

    def scalars(self, t: int, lr: float, memory: Memory) -> Scalars:
        beta = self.momentum
        return {"beta": beta, "gain": 1 - beta, "of_m": lr * self.nu, "of_g": lr * (1 - self.nu)}

    def update(self, h: Any, p: Value, g: Value, /, *state: Value) -> tuple[Value, ...]:
        m = h.beta * state[0] + h.gain * g
        return p - (h.of_m * m + h.of_g * g), m
