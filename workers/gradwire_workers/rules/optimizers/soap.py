import math
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from gradwire_workers.rules.named import Decay, Length
from gradwire_workers.rules.parts import Cautious
from gradwire_workers.rules.rule import Memory, Name, Rule, Scalars, Shape, Slot
from gradwire_workers.rules.stages import Begin, Fused, Move, Norms, Stages, Value, descend
from gradwire_workers.runtime.schema import NonNegative, Positive

Matrices = Mapping[int, Value]  # by axis


class SOAP(Cautious):
    """Adam in the eigenbases of Shampoo's preconditioners (Vyas et al. 2025).

        m, v = Adam's moments of Q0ᵀ·g·Q1
        θ = (1 − ηλ)·(θ − η·(√c2 / c1)·Q0·(m / (√v + ε))·Q1ᵀ)
        G0 = β·G0 + (1 − β)·g·gᵀ            G1 likewise, from gᵀ·g; β is shampoo_beta, or β2 if that is null

    Each axis no longer than `max_precond_dim` has two square matrices, G and Q. A vector has them only with
    `precondition_1d`. A tensor's first update does not move it: it computes each G, and sets Q to that G's
    eigenvectors. After that, one power iteration renews Q every `precondition_frequency` updates.
    `normalize_grads` scales each direction to an rms of 1. The authors' `merge_dims` is not offered.

    The last bits depend on the backend, so each step logs the whole state. Where the first G has several
    zero eigenvalues, as for a matrix that is far from square, their eigenvectors are arbitrary, and two
    backends or libraries take different, equally valid paths.
    """

    names = (Name("soap", "Adam in Shampoo's eigenbases", authors={"weight_decay": 0.01}),)
    elementwise = False
    fixed = (*Rule.fixed, "max_precond_dim", "precondition_1d")

    lr: NonNegative = 3e-3
    decoupled_weight_decay: Literal[True] = True
    step_count: Literal["per_tensor"] = "per_tensor"
    betas: tuple[Decay, Decay] = (0.95, 0.95)
    shampoo_beta: Decay | None = None
    eps: Positive = 1e-8
    precondition_frequency: Length = 10
    max_precond_dim: Length = 10_000
    precondition_1d: bool = False
    normalize_grads: bool = False
    correct_bias: bool = True

    @property
    def exact(self) -> bool:
        return False

    def _axes(self, shape: Shape) -> list[int]:
        if len(shape) == 1 and not self.precondition_1d:
            return []
        return [axis for axis, length in enumerate(shape) if length <= self.max_precond_dim]

    def slots(self, shape: Shape) -> dict[str, Slot]:
        shapes = {"exp_avg": shape, "exp_avg_sq": shape}
        for kind in ("gram", "basis"):
            shapes |= {f"{kind}_{axis}": (shape[axis], shape[axis]) for axis in self._axes(shape)}
        return {name: Slot(own, 0.0) for name, own in shapes.items()}

    def scalars(self, t: int, lr: float, memory: Memory) -> Scalars:
        beta1, beta2 = self.betas
        beta = beta2 if self.shampoo_beta is None else self.shampoo_beta
        moves = t - 1
        shrink = 1 - lr * self.weight_decay if moves else 1.0
        if moves and self.correct_bias:
            lr *= math.sqrt(1 - beta2**moves) / (1 - beta1**moves)
        return {
            "shrink": shrink,
            "moves": moves,
            "lr": lr * shrink,
            "beta1": beta1,
            "gain1": 1 - beta1,
            "beta2": beta2,
            "gain2": 1 - beta2,
            "beta": beta,
            "gain": 1 - beta,
            "eps": self.eps,
        }

    def update(self, h: Any, p: Value, g: Value, /, *state: Value) -> tuple[Value, ...]:
        return p, g

    def stages(self, h: Any, xp: Any, p: Value, /, *state: Value) -> Stages:
        m, v, *squares = state
        axes = self._axes(p.shape)
        grams = dict(zip(axes, squares[: len(axes)], strict=True))
        bases = dict(zip(axes, squares[len(axes) :], strict=True))
        g = xp.empty_like(p)
        yield Begin(g)
        for axis, gram in grams.items():
            rows = xp.moveaxis(g, axis, 0).reshape(len(gram), -1)
            yield Fused(_average, gram, rows @ rows.T)
        if not h.moves:
            for axis, basis in bases.items():
                basis[...] = xp.linalg.eigh(grams[axis])[1][:, ::-1]
            yield Norms(*bases.values())  # This refuses a basis that is not finite.
            return
        u = _rotated(g, bases)
        yield Fused(_adam, u, m, v)
        u = _rotated(u, _inverse(bases))
        length = h.lr
        if self.normalize_grads:
            (norm,) = yield Norms(u)
            length /= 1e-30 + norm / math.sqrt(p.size)
        yield Move(descend, u, length=length)
        if bases and h.moves % self.precondition_frequency == 0:
            _renew(xp, m, v, grams, bases)
            yield Norms(m, *bases.values())


def _average(h: Any, gram: Value, product: Value) -> tuple[Value, ...]:
    return h.beta * gram + h.gain * product, product


def _adam(h: Any, g: Value, m: Value, v: Value) -> tuple[Value, ...]:
    m = h.beta1 * m + h.gain1 * g
    v = h.beta2 * v + h.gain2 * g * g
    return m / (np.sqrt(v) + h.eps), m, v


def _inverse(bases: Matrices) -> Matrices:
    return {axis: basis.T for axis, basis in bases.items()}


def _rotated(array: Value, bases: Matrices) -> Value:
    """The array's coordinates in the bases, contiguous. The reshapes copy nothing."""
    shape = array.shape
    for axis, basis in bases.items():
        if axis == len(shape) - 1:
            array = array.reshape(-1, len(basis)) @ basis
        else:
            array = basis.T @ array.reshape(math.prod(shape[:axis]), len(basis), -1)
    return array.reshape(shape)


def _renew(xp: Any, m: Value, v: Value, grams: Matrices, bases: Matrices) -> None:
    """One power iteration on each basis. m is carried into the new ones, and v follows their order."""
    unrotated = _rotated(m, _inverse(bases))
    for axis, basis in bases.items():
        product = grams[axis] @ basis
        order = xp.argsort(-(basis * product).sum(axis=0))
        v[...] = v.take(order, axis=axis)
        basis[...] = xp.linalg.qr(product.take(order, axis=1))[0]
    m[...] = _rotated(unrotated, bases)
