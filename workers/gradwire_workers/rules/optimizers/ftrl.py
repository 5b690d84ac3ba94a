from typing import Annotated, Any

import numpy as np
from pydantic import Field

from gradwire_workers.rules.parts import ratio
from gradwire_workers.rules.rule import Memory, Name, Rule, Scalars
from gradwire_workers.rules.stages import Value
from gradwire_workers.runtime.schema import NonNegative


class FTRL(Rule):
    """Follow the regularized leader, which drives small weights to exactly 0 (McMahan et al. 2013).

        n' = n + g²                         q = −lr_power
        z = z + g + 2·l2_shrinkage·θ − θ·(n'^q − n^q) / η
        θ = (clip(z, −l1, l1) − z) / ((n'^q + beta) / η + 2·l2)

    θ is rebuilt from z, so a first gradient of 0 sets it to 0. At a rate of 0, where Keras gives NaN, a step
    changes nothing. With an `lr_power` other than −0.5, the last bits depend on the backend.
    """

    names = (Name("ftrl", "Follow the regularized leader, for sparse linear models", keras={}),)

    lr_power: Annotated[float, Field(le=0)] = -0.5
    initial_accumulator_value: NonNegative = 0.1
    l1: NonNegative = 0.0
    l2: NonNegative = 0.0
    l2_shrinkage: NonNegative = 0.0
    beta: NonNegative = 0.0

    @property
    def exact(self) -> bool:
        return self.lr_power == -0.5

    def state(self) -> dict[str, float]:
        return {"accumulator": self.initial_accumulator_value, "linear": 0.0}

    def scalars(self, t: int, lr: float, memory: Memory) -> Scalars:
        penalties = {"l1": self.l1, "l2": 2 * self.l2, "shrinkage": 2 * self.l2_shrinkage}
        return {"lr": lr, "q": -self.lr_power, "beta": self.beta, **penalties}

    def update(self, h: Any, p: Value, g: Value, /, *state: Value) -> tuple[Value, ...]:
        n, z = state
        new_n = n + g * g
        before, after = (np.sqrt(x) if self.exact else np.power(x, h.q) for x in (n, new_n))
        new_z = z + (g + h.shrinkage * p - (after - before) / h.lr * p)
        pull = np.minimum(np.maximum(new_z, -h.l1), h.l1) - new_z
        new_p = ratio(pull, (after + h.beta) / h.lr + h.l2, self.initial_accumulator_value)
        return tuple(np.where(h.lr == 0, old, new) for old, new in ((p, new_p), (n, new_n), (z, new_z)))
