from typing import Any, Self

from pydantic import model_validator

from gradwire_workers.rules.named import Fraction
from gradwire_workers.rules.parts import HeavyBall
from gradwire_workers.rules.rule import Memory, Name, Scalars
from gradwire_workers.rules.stages import Value


class SGD(HeavyBall):
    """Gradient descent with momentum (Polyak 1964; Sutskever et al. 2013).

        b = momentum·b + (1 − dampening)·g
        θ = θ − η·b                         with nesterov: θ − η·(g + momentum·b)

    The first b is g, undamped. Keras and Ruder keep η inside the buffer (`lr_in_buffer`), which gives other
    steps once the rate changes. With the preset `ruder` and `nesterov`, θ is the look-ahead point at which
    Ruder takes the next gradient.
    """

    names = (
        Name(
            "sgd",
            "Gradient descent, with optional momentum",
            torch={},
            optax={},
            keras={"lr": 0.01, "lr_in_buffer": True},
            ruder={"momentum": 0.9, "lr_in_buffer": True},
        ),
        Name("fedavg", "Federated averaging: SGD at rate 1", paper={"lr": 1}, flower={"lr": 1}),
        Name(
            "fedavgm",
            "Federated averaging with server momentum",
            paper={"lr": 1, "momentum": 0.9},
            flower={"lr": 1},
        ),
    )

    dampening: Fraction = 0.0

    @model_validator(mode="after")
    def _check_dampening(self) -> Self:
        if self.nesterov and self.dampening:
            raise ValueError("nesterov needs a dampening of 0")
        return self

    def scalars(self, t: int, lr: float, memory: Memory) -> Scalars:
        scalars = super().scalars(t, lr, memory)
        if memory.get("buffer_begun"):
            scalars["gain"] *= 1 - self.dampening
        if self.momentum:
            memory["buffer_begun"] = 1.0
        return scalars

    def update(self, h: Any, p: Value, g: Value, /, *state: Value) -> tuple[Value, ...]:
        return self.with_momentum(h, p, g, *state)
