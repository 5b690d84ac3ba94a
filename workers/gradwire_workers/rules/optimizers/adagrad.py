from typing import Any, Literal

from gradwire_workers.rules.parts import Accumulating, ratio, root
from gradwire_workers.rules.rule import Memory, Name, Scalars
from gradwire_workers.rules.stages import Value
from gradwire_workers.runtime.schema import NonNegative


class Adagrad(Accumulating):
    """Divides by the root of all past squared gradients (Duchi, Hazan and Singer 2011).

        s = s + g²
        θ = θ − η / (1 + (t − 1)·lr_decay) · g / (√s + ε)

    optax, Keras and Ruder divide by √(s + ε) (`eps_mode` inside). s starts at `initial_accumulator_value`,
    or at ε² if that is null, as in Reddi et al. 2021, whose τ is ε.
    """

    names = (
        Name(
            "adagrad",
            "Rates that fall with the sum of squared gradients",
            torch={},
            optax={"eps": 1e-7, "eps_mode": "inside", "initial_accumulator_value": 0.1},
            keras={"lr": 1e-3, "eps": 1e-7, "eps_mode": "inside", "initial_accumulator_value": 0.1},
            ruder={"eps": 1e-8, "eps_mode": "inside"},
        ),
        Name(
            "fedadagrad",
            "Adagrad as a federated server optimizer",
            paper={"lr": 0.1, "eps": 1e-3, "initial_accumulator_value": None},
            flower={"lr": 0.1, "eps": 1e-3},
        ),
    )

    lr: NonNegative = 0.01
    lr_decay: NonNegative = 0.0
    eps: NonNegative = 1e-10
    eps_mode: Literal["outside", "inside"] = "outside"

    def state(self) -> dict[str, float]:
        return {"sum": self.start}

    def scalars(self, t: int, lr: float, memory: Memory) -> Scalars:
        return {"lr": lr / (1 + (t - 1) * self.lr_decay), "eps": self.eps}

    def update(self, h: Any, p: Value, g: Value, /, *state: Value) -> tuple[Value, ...]:
        s = state[0] + g * g
        return p - h.lr * ratio(g, root(h, s, self.eps_mode), self.eps), s
