import math
from typing import Annotated, Any, Literal

from pydantic import Field

from gradwire.errors import Invalid
from gradwire_workers.rules.named import Decay
from gradwire_workers.rules.parts import Cautious, moment_weights
from gradwire_workers.rules.rule import Memory, Name, Scalars, Shape, Slot
from gradwire_workers.rules.stages import Begin, Move, Norms, Stacked, Stages, Value, descend
from gradwire_workers.runtime.schema import Positive

Scaling = Literal["original", "transposed", "spectral_unclamped", "match_rms_adamw", "none"]


class Muon(Cautious):
    """Momentum, made nearly orthogonal by Newton–Schulz iteration (Jordan et al. 2024). For matrices only.

        m = momentum·m + (1 − momentum)·g
        X = momentum·m + (1 − momentum)·g                  without nesterov: m
        X = X / max(‖X‖, ε)
        X = a·X + (b·XXᵀ + c·(XXᵀ)²)·X                     ns_steps times, with ns_coefficients a, b, c
        θ = θ − η·scale·X

    `adjust_lr_fn` chooses the scale: `original` is √max(1, rows / columns), `transposed` is
    √max(1, columns / rows), `spectral_unclamped` is √(rows / columns), `match_rms_adamw` is
    rms·√max(rows, columns), and `none` is 1.

    optax and Keras divide by ‖X‖ + ε (`eps_mode` added). optax applies Adam's `bias_correction`. Keras adds
    all of g to m, without the factor 1 − momentum (`averaged` false).

    torch iterates in bfloat16 and this rule in the parameter's precision, so they agree to a few percent.
    The last bits depend on the backend. Give the tensors that are not matrices to another rule with a group.
    """

    names = (
        Name(
            "muon",
            "Orthogonalized momentum, for matrices",
            torch={"weight_decay": 0.1},
            optax={"eps": 1e-8, "eps_mode": "added", "bias_correction": True, "adjust_lr_fn": "transposed"},
            keras={
                "weight_decay": 4e-3,
                "eps_mode": "added",
                "averaged": False,
                "adjust_lr_fn": "match_rms_adamw",
            },
        ),
    )
    elementwise = False

    decoupled_weight_decay: bool = True
    momentum: Decay = 0.95
    nesterov: bool = True
    averaged: bool = True
    bias_correction: bool = False
    ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315)
    ns_steps: Annotated[int, Field(ge=0, lt=100)] = 5
    eps: Positive = 1e-7
    eps_mode: Literal["floor", "added"] = "floor"
    adjust_lr_fn: Scaling | None = "original"
    rms: Positive = 0.2

    @property
    def exact(self) -> bool:
        return False

    def state(self) -> dict[str, float]:
        return {"momentum_buffer": 0.0}

    def slots(self, shape: Shape) -> dict[str, Slot]:
        if len(shape) != 2:
            raise Invalid(
                f"muon takes only matrices, not shape {list(shape)}; use a group to give it another optimizer"
            )
        return super().slots(shape)

    def scalars(self, t: int, lr: float, memory: Memory) -> Scalars:
        beta = self.momentum
        gain = 1 - beta if self.averaged else 1.0
        of_m = beta if self.nesterov else 1.0
        of_g = gain if self.nesterov else 0.0
        if self.bias_correction:
            of_m, of_g = moment_weights(beta, t, self.nesterov)
        return {"lr": lr, "beta": beta, "gain": gain, "of_m": of_m, "of_g": of_g}

    def update(self, h: Any, p: Value, g: Value, /, *state: Value) -> tuple[Value, ...]:
        m = h.beta * state[0] + h.gain * g
        return p, m, h.of_m * m + h.of_g * g

    def _scale(self, rows: int, columns: int) -> float:
        return {
            "original": math.sqrt(max(1, rows / columns)),
            "transposed": math.sqrt(max(1, columns / rows)),
            "spectral_unclamped": math.sqrt(rows / columns),
            "match_rms_adamw": self.rms * math.sqrt(max(rows, columns)),
            "none": 1.0,
        }[self.adjust_lr_fn or "original"]

    def stages(self, h: Any, xp: Any, p: Value, /, *state: Value) -> Stages:
        x = xp.empty_like(p)
        yield Begin(*state, x)
        (norm,) = yield Norms(x)
        x /= max(norm, self.eps) if self.eps_mode == "floor" else norm + self.eps
        x = yield Stacked(_orthogonalized, x, self.ns_steps, *self.ns_coefficients)
        yield Move(descend, x, length=h.lr * self._scale(*p.shape))


def _orthogonalized(x: Value, steps: int, a: float, b: float, c: float) -> Value:
    """Newton–Schulz iteration on each of a stack of matrices. It overwrites `x`."""
    # XXᵀX can be bracketed either way, and the smaller square is the cheaper.
    tall = x.shape[1] > x.shape[2]
    for _ in range(steps):
        transposed = x.swapaxes(1, 2)
        gram = transposed @ x if tall else x @ transposed
        # The square is symmetric. Written so, NumPy computes only half of its product.
        polynomial = gram @ gram.swapaxes(1, 2)
        polynomial *= c
        gram *= b
        polynomial += gram
        change = x @ polynomial if tall else polynomial @ x
        x *= a
        x += change
    return x
