from typing import Any, ClassVar, Literal

import numpy as np

from gradwire_workers.rules.parts import Accumulating, Moments
from gradwire_workers.rules.rule import Memory, Name, Scalars
from gradwire_workers.rules.stages import Value
from gradwire_workers.runtime.schema import Count

_KERAS = {"eps": 1e-7, "eps_mode": "hat"}
_OPTAX = {"amsgrad_correction": "before"}
_RUDER = {"amsgrad_correction": "none"}
_AMSGRAD = {"amsgrad": True}
_DECOUPLED = {"decoupled_weight_decay": True}
_FEDERATED = {"lr": 0.1, "betas": (0.9, 0.99), "eps": 1e-3}


class Adam(Moments, Accumulating):
    """Adaptive moments (Kingma and Ba 2015; AMSGrad: Reddi et al. 2018; AdamW: Loshchilov and Hutter 2019).

        m = β1·m + (1 − β1)·g               c1 = 1 − β1^t
        v = β2·v + (1 − β2)·g²              c2 = 1 − β2^t
        θ = θ − η·(m / c1) / (√(v / c2 + eps_root) + ε)

    Keras and torch's SparseAdam add ε before correcting v, which makes it ε / √c2 (`eps_mode` hat).
    `nesterov` is optax's Nadam. `amsgrad` uses the largest v so far in place of v. torch and Keras divide
    by c2 after taking that maximum (`amsgrad_correction` after), optax divides before it (before), and Ruder
    leaves out both c1 and c2 (none).

    FedAdam in Reddi et al. 2021 has no `bias_correction` and starts v at ε² (`initial_accumulator_value`
    null). Flower corrects as Keras does, but one step ahead (`step_offset`).
    """

    names: ClassVar[tuple[Name, ...]] = (
        Name("adam", "Adaptive moments", torch={}, optax=_OPTAX, keras=_KERAS, ruder=_RUDER),
        Name(
            "amsgrad",
            "Adam with the largest second moment so far",
            torch=_AMSGRAD,
            optax=_OPTAX | _AMSGRAD,
            keras=_KERAS | _AMSGRAD,
            ruder=_RUDER | _AMSGRAD,
        ),
        Name(
            "adamw",
            "Adam with decoupled weight decay",
            torch=_DECOUPLED | {"weight_decay": 1e-2},
            optax=_OPTAX | _DECOUPLED | {"weight_decay": 1e-4},
            keras=_KERAS | {"weight_decay": 4e-3},
        ),
        Name("sparseadam", "Adam as torch applies it to sparse rows", torch={"eps_mode": "hat"}),
        Name(
            "fedadam",
            "Adam as a federated server optimizer",
            paper=_FEDERATED | {"bias_correction": False, "initial_accumulator_value": None},
            flower=_FEDERATED | {"eps_mode": "hat", "step_offset": 1},
        ),
    )

    amsgrad: bool = False
    amsgrad_correction: Literal["after", "before", "none"] = "after"
    bias_correction: bool = True
    step_offset: Count = 0

    def state(self) -> dict[str, float]:
        return {"exp_avg": 0.0, "exp_avg_sq": self.start, **({"max_exp_avg_sq": 0.0} if self.amsgrad else {})}

    def corrections(self, t: int, memory: Memory) -> tuple[float, float, float]:
        if self.bias_correction and not (self.amsgrad and self.amsgrad_correction == "none"):
            return super().corrections(t + self.step_offset, memory)
        return (self.betas[0], 1 - self.betas[0], 1.0) if self.nesterov else (1.0, 0.0, 1.0)

    def scalars(self, t: int, lr: float, memory: Memory) -> Scalars:
        scalars = super().scalars(t, lr, memory)
        if self.amsgrad and self.amsgrad_correction == "before":
            scalars.update(unbias=scalars["of_root"] ** 2, of_root=1.0, eps_root=self.eps_root)
        return scalars

    def update(self, h: Any, p: Value, g: Value, /, *state: Value) -> tuple[Value, ...]:
        if not self.amsgrad:
            return super().update(h, p, g, *state)
        m, v = self.moments(h, g, *state[:2])
        largest = np.maximum(state[2], h.unbias * v if self.amsgrad_correction == "before" else v)
        return p - self.step(h, g, m, largest), m, v, largest
