from typing import Any

from gradwire_workers.rules.parts import Moments, trust
from gradwire_workers.rules.rule import Memory, Name, Scalars
from gradwire_workers.rules.stages import Begin, Move, Norms, Stages, Value, descend


class LAMB(Moments):
    """Adam with each tensor's step scaled to the tensor's norm (You et al. 2020).

        u = (m / c1) / (√(v / c2) + ε) + λ·θ
        θ = θ − η·(‖θ‖ / ‖u‖)·u             the ratio is 1 if either norm is 0

    m, v, c1 and c2 are Adam's. Keras shrinks θ first and leaves λ out of u (`decoupled_weight_decay`).
    """

    names = (Name("lamb", "Layerwise Adam, for large batches", optax={"eps": 1e-6}, keras={"eps": 1e-7}),)
    elementwise = False

    def scalars(self, t: int, lr: float, memory: Memory) -> Scalars:
        return super().scalars(t, 1.0, memory) | {"lr": lr}

    def decay(self, h: Any, p: Value, g: Value) -> tuple[Value, Value]:
        return super().decay(h, p, g) if self.decoupled_weight_decay else (p, g)

    def update(self, h: Any, p: Value, g: Value, /, *state: Value) -> tuple[Value, ...]:
        m, v = self.moments(h, g, *state[:2])
        u = self.step(h, g, m, v)
        return p, m, v, u if self.decoupled_weight_decay else u + h.weight_decay * p

    def stages(self, h: Any, xp: Any, p: Value, /, *state: Value) -> Stages:
        u = xp.empty_like(p)
        yield Begin(*state, u)
        norms = yield Norms(p, u)
        yield Move(descend, u, length=h.lr * trust(*norms))
