from typing import Any

from pydantic import Field

from gradwire_workers.rules.named import Decay
from gradwire_workers.rules.parts import Cautious
from gradwire_workers.rules.rule import Memory, Name, Scalars
from gradwire_workers.rules.stages import Value


class AggMo(Cautious):
    """Aggregated momentum: one buffer for each of `betas` (Lucas et al. 2019).

    b[i] = β[i]·b[i] + g
    θ = θ − η·mean(b)
    """

    names = (Name("aggmo", "The mean of several momenta", torch_optimizer={}),)

    betas: tuple[Decay, ...] = Field((0.0, 0.9, 0.99), min_length=1, max_length=8)

    def state(self) -> dict[str, float]:
        return {f"momentum_buffer_{i}": 0.0 for i in range(len(self.betas))}

    def scalars(self, t: int, lr: float, memory: Memory) -> Scalars:
        return {"lr": lr / len(self.betas), **{f"beta{i}": beta for i, beta in enumerate(self.betas)}}

    def update(self, h: Any, p: Value, g: Value, /, *state: Value) -> tuple[Value, ...]:
        buffers = [getattr(h, f"beta{i}") * b + g for i, b in enumerate(state)]
        return p - h.lr * sum(buffers[1:], buffers[0]), *buffers
