from typing import Any

import numpy as np

from gradwire_workers.rules.rule import Memory, Name, Rule, Scalars
from gradwire_workers.rules.stages import Value
from gradwire_workers.runtime.schema import NonNegative


class ASGD(Rule):
    """SGD that also keeps an average `ax` of its iterates (Polyak and Juditsky 1992).

        θ = (1 − lambd·e)·θ − e·g
        ax = ax + μ·(θ − ax)
        e = η / (1 + lambd·η·t)^α           μ = 1 / max(1, t − t0)

    e and μ start at η and 1 and are computed after each step, so a new rate takes effect one step late.
    """

    names = (Name("asgd", "Averaged SGD", torch={}),)

    lr: NonNegative = 0.01
    lambd: NonNegative = 1e-4
    alpha: float = 0.75
    t0: float = 1e6

    def state(self) -> dict[str, float]:
        return {"ax": 0.0}

    def scalars(self, t: int, lr: float, memory: Memory) -> Scalars:
        eta = memory.get("eta", lr)
        mu = memory.get("mu", 1.0)
        memory.update(eta=lr / (1 + self.lambd * lr * t) ** self.alpha, mu=1 / max(1, t - self.t0))
        return {"eta": eta, "keep": 1 - self.lambd * eta, "mu": mu}

    def update(self, h: Any, p: Value, g: Value, /, *state: Value) -> tuple[Value, ...]:
        (ax,) = state
        p = h.keep * p - h.eta * g
        return p, np.where(h.mu == 1, p, ax + h.mu * (p - ax))
