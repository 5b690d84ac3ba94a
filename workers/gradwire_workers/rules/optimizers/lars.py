from typing import Any

from gradwire_workers.rules.parts import HeavyBall, trust
from gradwire_workers.rules.rule import Name
from gradwire_workers.rules.stages import Begin, Move, Norms, Stages, Value
from gradwire_workers.runtime.schema import NonNegative


class LARS(HeavyBall):
    """Momentum SGD with each tensor's gradient scaled to the tensor's norm (You, Gitman and Ginsburg 2017).

        r = trust_coefficient·‖θ‖ / (‖g‖ + ε)              1 if either norm is 0
        b = momentum·b + η·r·g
        θ = θ − b

    g includes the weight decay.
    """

    names = (Name("lars", "Layerwise momentum SGD, for large batches", optax={}),)
    elementwise = False

    momentum: NonNegative = 0.9
    lr_in_buffer: bool = True
    trust_coefficient: NonNegative = 1e-3
    eps: NonNegative = 0.0

    def update(self, h: Any, p: Value, g: Value, /, *state: Value) -> tuple[Value, ...]:
        return p, g

    def _move(self, h: Any, p: Value, _: Value, g: Value, *buffer: Value) -> tuple[Value, ...]:
        p, *new = self.with_momentum(h, p, h.trust * g, *buffer)
        return p, g, *new

    def stages(self, h: Any, xp: Any, p: Value, /, *state: Value) -> Stages:
        g = xp.empty_like(p)
        yield Begin(g)
        p_norm, g_norm = yield Norms(p, g)
        yield Move(self._move, g, *state, trust=trust(p_norm, g_norm, self.trust_coefficient, self.eps))
