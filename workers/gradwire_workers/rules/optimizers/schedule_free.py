import math
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from gradwire_workers.rules.named import Decay
from gradwire_workers.rules.parts import ratio
from gradwire_workers.rules.rule import Fill, Memory, Name, Rule, Scalars
from gradwire_workers.rules.stages import Value
from gradwire_workers.runtime.schema import Count, NonNegative

# At 0, θ would be z, and the average could not be recovered from them.
Interpolation = Annotated[float, Field(gt=0, lt=1)]


class ScheduleFree(Rule):
    """Steps z, averages it into x, and takes gradients at θ between them. Only θ and z are kept."""

    averages = True

    warmup_steps: Count = 0
    late_warmup: bool = False
    r: float = 0.0
    weight_lr_power: NonNegative = 2.0

    @property
    def interpolation(self) -> float:
        raise NotImplementedError

    def _warmed(self, steps: int) -> float:
        return min(1, steps / self.warmup_steps) if self.warmup_steps else 1.0

    def scalars(self, t: int, lr: float, memory: Memory) -> Scalars:
        largest = max(memory.get("lr_max", 0.0), lr * self._warmed(t))
        weight = math.pow(t, self.r) * math.pow(largest, self.weight_lr_power)
        total = memory.get("weight_sum", 0.0) + weight
        share = weight / total if total else 0.0
        beta = self.interpolation
        memory.update(lr_max=largest, weight_sum=total, interpolation=beta)
        lr *= self._warmed(t - self.late_warmup)
        return {"lr": lr, "share": share, "pace": lr * (1 - beta * (1 - share))}

    def decay(self, h: Any, p: Value, g: Value) -> tuple[Value, Value]:
        return (p, g) if self.decoupled_weight_decay else super().decay(h, p, g)

    def follow(self, h: Any, p: Value, z: Value, direction: Value) -> tuple[Value, Value]:
        if self.weight_decay and self.decoupled_weight_decay:
            direction = direction + h.weight_decay * p
        return p + (h.share * (z - p) - h.pace * direction), z - h.lr * direction

    def evaluation(self, memory: Memory, p: Value, /, *state: Value) -> Value:
        # The last step may have had a β of its own.
        beta = memory.get("interpolation") or self.interpolation
        return p + (1 - 1 / beta) * (state[0] - p)


class ScheduleFreeSGD(ScheduleFree):
    """SGD that needs no schedule, since it averages its iterates (Defazio et al. 2024).

        z = z − η·g                         z starts at θ
        x = (1 − c)·x + c·z                 c = w / (the sum of w so far)
        θ = (1 − momentum)·z + momentum·x   w = t^r·(the largest η so far)^weight_lr_power

    Train with θ, and evaluate x, which `averaged=true` reads. η rises linearly over `warmup_steps`. In optax,
    the rate that moves z rises one update later (`late_warmup`). A tensor's average counts only its own
    updates.
    """

    names = (
        Name(
            "schedule_free_sgd",
            "SGD with averaging in place of a schedule",
            authors={},
            optax={"late_warmup": True},
        ),
    )

    lr: NonNegative = 1.0
    decoupled_weight_decay: Literal[False] = False
    momentum: Interpolation = 0.9

    @property
    def interpolation(self) -> float:
        return self.momentum

    def state(self) -> dict[str, Fill]:
        return {"z": "parameter"}

    def update(self, h: Any, p: Value, g: Value, /, *state: Value) -> tuple[Value, ...]:
        return self.follow(h, p, state[0], g)


class ScheduleFreeAdamW(ScheduleFree):
    """AdamW that needs no schedule, since it averages its iterates (Defazio et al. 2024).

        v = β2·v + (1 − β2)·g²
        z = z − η·(g / (√(v / c2) + ε) + λ·θ)

    The rest is `schedule_free_sgd`'s, with β1 as its momentum. Evaluate what `averaged=true` reads.
    """

    names = (
        Name(
            "schedule_free_adamw",
            "AdamW with averaging in place of a schedule",
            authors={},
            optax={"late_warmup": True},
        ),
    )

    lr: NonNegative = 2.5e-3
    decoupled_weight_decay: bool = True
    betas: tuple[Interpolation, Decay] = (0.9, 0.999)
    eps: NonNegative = 1e-8

    @property
    def interpolation(self) -> float:
        return self.betas[0]

    def state(self) -> dict[str, Fill]:
        return {"z": "parameter", "exp_avg_sq": 0.0}

    def scalars(self, t: int, lr: float, memory: Memory) -> Scalars:
        beta2 = self.betas[1]
        own = {"beta2": beta2, "gain2": 1 - beta2, "of_root": (1 - beta2**t) ** -0.5, "eps": self.eps}
        return super().scalars(t, lr, memory) | own

    def update(self, h: Any, p: Value, g: Value, /, *state: Value) -> tuple[Value, ...]:
        z, v = state
        v = h.beta2 * v + h.gain2 * g * g
        return *self.follow(h, p, z, ratio(g, h.of_root * np.sqrt(v) + h.eps, self.eps)), v
