import math
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from gradwire_workers.rules.named import Decay
from gradwire_workers.rules.parts import Cautious
from gradwire_workers.rules.rule import Memory, Name, Rule, Scalars, Shape, Slot
from gradwire_workers.rules.stages import AxisSums, Begin, Fused, Move, Norms, Stages, Value, descend
from gradwire_workers.runtime.schema import Count, NonNegative, Positive

_ADDED = {"eps": (1e-30, 1e-3), "eps_mode": "added"}


class Adafactor(Cautious):
    """Keeps a matrix's second moment as a row and a column (Shazeer and Stern 2018).

        w = t^beta2_decay
        R = (1 − w)·R + w·(row means of g²)                C likewise, from column means
        U = g / √(R·C / mean(R))                           a vector keeps its whole average of g²
        θ = θ − min(η, 1 / √t)·max(ε2, rms(θ))·U / max(1, rms(U) / d)

    torch uses ε1, by default the dtype's machine epsilon, as a floor under mean(R) and under the root;
    optax and Keras add it to g² (`eps_mode`). Keras takes rms(θ) after weight decay (`scale_after_decay`).

    optax takes η as it is (`relative_step` false) and decays by λ instead of ηλ (`decay_with_lr` false). It
    factors the two largest axes instead of the last two, and only if both reach `min_dim_size_to_factor`.

    Four more options come from optax. `factored` false keeps the whole average of g² for matrices too.
    `scale_parameter` false leaves out the factor max(ε2, rms(θ)). A `d` of null leaves out the last division.
    `step_momentum` averages the steps.
    """

    names = (
        Name(
            "adafactor",
            "A factored second moment, which takes little memory",
            torch={},
            optax=_ADDED
            | {"lr": 1, "relative_step": False, "decay_with_lr": False, "min_dim_size_to_factor": 128},
            keras=_ADDED | {"lr": 1e-3, "scale_after_decay": True},
        ),
    )
    elementwise = False
    fixed = (*Rule.fixed, "factored", "min_dim_size_to_factor")

    lr: NonNegative = 0.01
    decoupled_weight_decay: Literal[True] = True
    beta2_decay: Annotated[float, Field(le=0)] = -0.8
    eps: tuple[NonNegative | None, NonNegative] = (None, 1e-3)
    eps_mode: Literal["floor", "added"] = "floor"
    d: Positive | None = 1.0
    step_momentum: Decay = 0.0
    factored: bool = True
    min_dim_size_to_factor: Count | None = None
    relative_step: bool = True
    scale_parameter: bool = True
    scale_after_decay: bool = False
    decay_with_lr: bool = True

    def _axes(self, shape: Shape) -> tuple[int, int] | None:
        """The axis that R keeps and the one that C keeps, if the shape is factored."""
        if not self.factored or len(shape) < 2:
            return None
        if self.min_dim_size_to_factor is None:
            return len(shape) - 2, len(shape) - 1
        *_, rows, columns = sorted(range(len(shape)), key=shape.__getitem__)
        return (rows, columns) if shape[rows] >= self.min_dim_size_to_factor else None

    def slots(self, shape: Shape) -> dict[str, Slot]:
        shapes = {"variance": shape}
        if axes := self._axes(shape):
            row, column = ((*shape[:axis], 1, *shape[axis + 1 :]) for axis in reversed(axes))
            shapes = {"row_var": row, "col_var": column}
        if self.step_momentum:
            shapes["exp_avg"] = shape
        return {name: Slot(own, 0.0) for name, own in shapes.items()}

    def scalars(self, t: int, lr: float, memory: Memory) -> Scalars:
        share = math.pow(t, self.beta2_decay)
        return {
            "shrink": 1 - self.weight_decay * (lr if self.decay_with_lr else 1),
            "lr": min(lr, 1 / math.sqrt(t)) if self.relative_step else lr,
            "keep": 1 - share,
            "share": share,
            "momentum": self.step_momentum,
        }

    def update(self, h: Any, p: Value, g: Value, /, *state: Value) -> tuple[Value, ...]:
        return p, g, g * g

    def stages(self, h: Any, xp: Any, p: Value, /, *state: Value) -> Stages:
        limits = np.finfo(p.dtype)
        eps1 = float(limits.eps) if self.eps[0] is None else self.eps[0]
        added = eps1 if self.eps_mode == "added" else 0.0
        floor = eps1 if self.eps_mode == "floor" else 0.0
        tiny = float(limits.tiny)
        floor = max(floor, tiny)  # Backends differ on subnormal numbers.
        if self.weight_decay:  # The parameter's norm is that before `Begin` shrinks it.
            (p_norm,) = yield Norms(p)
        u = xp.empty(p.shape, p.dtype)
        work = xp.empty(p.shape, p.dtype)
        yield Begin(u, work)
        if axes := self._axes(p.shape):
            rows, columns = axes
            r, c = state[:2]
            # Each sum gives way to a root. Roots come before the product, which could otherwise underflow.
            left, right = yield AxisSums(work, columns, rows)
            yield Fused(_average, r, left, count=p.shape[columns], added=added)
            yield Fused(_average_and_root, c, right, count=p.shape[rows], added=added, tiny=tiny)
            (left[...],) = yield AxisSums(r, rows)
            yield Fused(_relative_root, left, r, count=p.shape[rows], floor=floor)
            xp.multiply(left, right, out=work)
        else:
            yield Fused(_average_and_root, state[0], work, count=1, added=added, tiny=tiny)
        yield Fused(_divide, u, work, floor=floor)
        if self.weight_decay:
            (u_norm,) = yield Norms(u)
        else:
            u_norm, p_norm = yield Norms(u, p)
        p_rms = p_norm / math.sqrt(p.size)
        u_rms = u_norm / math.sqrt(p.size)
        length = h.lr / max(1, u_rms / self.d) if self.d else h.lr
        if self.scale_parameter:
            length *= max(self.eps[1], p_rms * abs(h.shrink) if self.scale_after_decay else p_rms)
        if self.step_momentum:
            yield Move(_descend_with_momentum, u, state[-1], length=length)
        else:
            yield Move(descend, u, length=length)


def _average(h: Any, average: Value, total: Value) -> tuple[Value, ...]:
    return h.keep * average + h.share * (total / h.count + h.added), total


def _average_and_root(h: Any, average: Value, total: Value) -> tuple[Value, ...]:
    average, _ = _average(h, average, total)
    return average, np.sqrt(np.where(average < h.tiny, 0, average))  # A subnormal average is stored as 0.


def _relative_root(h: Any, total: Value, square: Value) -> tuple[Value, ...]:
    return np.sqrt(square) / np.sqrt(np.maximum(total / h.count, h.floor)), square


def _divide(h: Any, g: Value, denominator: Value) -> tuple[Value, ...]:
    return g / np.maximum(denominator, h.floor), denominator


def _descend_with_momentum(h: Any, p: Value, g: Value, u: Value, m: Value) -> tuple[Value, ...]:
    m = h.momentum * m + (1 - h.momentum) * h.length * u
    return p - m, u, m
