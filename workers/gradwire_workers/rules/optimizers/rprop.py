from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, model_validator

from gradwire_workers.rules.rule import Memory, Name, Rule, Scalars
from gradwire_workers.rules.stages import Value
from gradwire_workers.runtime.schema import NonNegative, Positive


class Rprop(Rule):
    """Steps by the gradient's sign, with a size for each element (Riedmiller and Braun 1993).

        s = s·etas[1] if g kept its sign, s·etas[0] if it flipped; clamped to step_sizes
        θ = θ − s·sign(g)                   a flipped g counts as 0, here and in the next comparison

    s starts at the η of an element's first step; later rates have no effect.
    """

    names = (Name("rprop", "Resilient backpropagation, for full batches", torch={}),)

    lr: NonNegative = 0.01
    etas: tuple[Annotated[float, Field(gt=0, lt=1)], Annotated[float, Field(gt=1)]] = (0.5, 1.2)
    step_sizes: tuple[Positive, Positive] = (1e-6, 50.0)

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.step_sizes[0] > self.step_sizes[1]:
            raise ValueError("step_sizes must be the smallest size, then the largest")
        return self

    def state(self) -> dict[str, float]:
        return {"prev": 0.0, "step_size": 0.0}  # a size of 0 means that the element has not stepped yet

    def scalars(self, t: int, lr: float, memory: Memory) -> Scalars:
        down, up = self.etas
        least, most = self.step_sizes
        return {"lr": lr, "down": down, "up": up, "least": least, "most": most}

    def update(self, h: Any, p: Value, g: Value, /, *state: Value) -> tuple[Value, ...]:
        previous, size = state
        agreement = g * previous
        size = np.where(size == 0, h.lr, size)
        size = size * np.where(agreement > 0, h.up, np.where(agreement < 0, h.down, 1))
        size = np.minimum(np.maximum(size, h.least), h.most)
        g = np.where(agreement < 0, 0, g)
        return p - size * np.sign(g), g, size
