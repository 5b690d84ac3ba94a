from typing import Any

import numpy as np

from gradwire_workers.rules.rule import Memory, Name, Rule, Scalars
from gradwire_workers.rules.stages import Value
from gradwire_workers.runtime.schema import NonNegative, Positive


class AdaptiveRevision(Rule):
    """Adagrad for stale gradients (McMahan and Streeter 2014), as Petuum's parameter server implements it.

        b = the sum of the gradients applied since the step's `base_version`
        z = z + g² + 2·g·b
        z′ = max(z′, z)
        θ = θ − η/√z′ · g + (η/√z′_before − η/√z′) · b

    The last term takes back part of the steps that g could not see. With no delay this is Adagrad.
    """

    names = (Name("adaptive_revision", "Adagrad that corrects for stale gradients", paper={}),)
    delay_tolerant = True

    lr: NonNegative = 0.1
    initial_accumulator_value: Positive = 1.0

    def state(self) -> dict[str, float]:
        start = self.initial_accumulator_value
        return {"sum": start, "max_sum": start, "gradient_sum": 0.0, "backlog": 0.0}

    def scalars(self, t: int, lr: float, memory: Memory) -> Scalars:
        return {"lr": lr}

    def update(self, h: Any, p: Value, g: Value, /, *state: Value) -> tuple[Value, ...]:
        z, peak_before, total, backlog = state
        z = z + g * (g + 2 * backlog)
        peak = np.maximum(peak_before, z)
        rate = h.lr / np.sqrt(peak)
        p = p - rate * g + (h.lr / np.sqrt(peak_before) - rate) * backlog
        return p, z, peak, total + g, 0 * backlog
