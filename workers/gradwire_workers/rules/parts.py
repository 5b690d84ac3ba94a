"""Arithmetic that several rules share."""

from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from gradwire_workers.rules.named import Decay
from gradwire_workers.rules.rule import Memory, Rule, Scalars
from gradwire_workers.rules.stages import Value
from gradwire_workers.runtime.schema import NonNegative


def ratio(numerator: Value, denominator: Value, eps: float) -> Value:
    """A quotient in which 0 / 0, which only happens without `eps`, is 0."""
    return numerator / (denominator if eps else np.where(denominator == 0, 1, denominator))


def root(h: Any, square: Value, eps_mode: str) -> Value:
    return np.sqrt(square + h.eps) if eps_mode == "inside" else np.sqrt(square) + h.eps


def trust(parameter_norm: float, step_norm: float, coefficient: float = 1.0, eps: float = 0.0) -> float:
    """The factor that makes a step proportional to its parameter."""
    return coefficient * parameter_norm / (step_norm + eps) if parameter_norm and step_norm else 1.0


def moment_weights(beta: float, t: int, nesterov: bool) -> tuple[float, float]:
    """The weights of a running average and of the gradient in an unbiased mean, which may look ahead."""
    if nesterov:
        return beta / (1 - beta ** (t + 1)), (1 - beta) / (1 - beta**t)
    return 1 / (1 - beta**t), 0.0


class Cautious(Rule):
    """A rule with momentum. Its new parameter must be the old one less a step that does not read it."""

    cautious: bool = Field(
        False, description="Moves only the elements whose step goes against g, and those further."
    )

    @property
    def is_cautious(self) -> bool:
        return self.cautious


class HeavyBall(Cautious):
    """A rule that passes its direction through a momentum buffer."""

    momentum: NonNegative = 0.0
    nesterov: bool = False
    lr_in_buffer: bool = False

    @model_validator(mode="after")
    def _check_momentum(self) -> Self:
        if self.nesterov and not self.momentum:
            raise ValueError("nesterov needs a momentum above 0")
        return self

    def state(self) -> dict[str, float]:
        return {"momentum_buffer": 0.0} if self.momentum else {}

    def scalars(self, t: int, lr: float, memory: Memory) -> Scalars:
        gain = lr if self.lr_in_buffer else 1.0
        pace = 1.0 if self.lr_in_buffer else lr
        return {"lr": lr, "momentum": self.momentum, "gain": gain, "pace": pace}

    def with_momentum(self, h: Any, p: Value, direction: Value, *buffer: Value) -> tuple[Value, ...]:
        """The new parameter, and the new buffer if there is one."""
        if not self.momentum:
            return (p - h.lr * direction,)
        push = h.gain * direction
        b = h.momentum * buffer[0] + push
        return p - h.pace * (push + h.momentum * b if self.nesterov else b), b


class Moments(Cautious):
    """A rule that divides a running mean of the gradient by the root of a running mean of squares."""

    betas: tuple[Decay, Decay] = (0.9, 0.999)
    eps: NonNegative = 1e-8
    eps_root: NonNegative = 0.0
    eps_mode: Literal["outside", "hat"] = "outside"
    nesterov: bool = False

    def state(self) -> dict[str, float]:
        return {"exp_avg": 0.0, "exp_avg_sq": 0.0}

    def corrections(self, t: int, memory: Memory) -> tuple[float, float, float]:
        """The weights of m and of g in the numerator, and what v is divided by."""
        return *moment_weights(self.betas[0], t, self.nesterov), 1 - self.betas[1] ** t

    def scalars(self, t: int, lr: float, memory: Memory) -> Scalars:
        beta1, beta2 = self.betas
        of_m, of_g, c2 = self.corrections(t, memory)
        of_root = c2**-0.5
        return {
            "beta1": beta1,
            "gain1": 1 - beta1,
            "beta2": beta2,
            "gain2": 1 - beta2,
            "of_m": lr * of_m,
            "of_g": lr * of_g,
            "of_root": of_root,
            "eps": self.eps * of_root if self.eps_mode == "hat" else self.eps,
            "eps_root": self.eps_root * c2,
        }

    def second_moment(self, h: Any, g: Value, m: Value, v: Value) -> Value:
        return h.beta2 * v + h.gain2 * g * g

    def moments(self, h: Any, g: Value, m: Value, v: Value) -> tuple[Value, Value]:
        m = h.beta1 * m + h.gain1 * g
        return m, self.second_moment(h, g, m, v)

    def step(self, h: Any, g: Value, m: Value, v: Value) -> Value:
        mean = h.of_m * m + h.of_g * g if self.nesterov else h.of_m * m
        return ratio(mean, h.of_root * np.sqrt(v + h.eps_root if self.eps_root else v) + h.eps, self.eps)

    def update(self, h: Any, p: Value, g: Value, /, *state: Value) -> tuple[Value, ...]:
        m, v = self.moments(h, g, *state)
        return p - self.step(h, g, m, v), m, v


class Accumulating(Rule):
    """A rule whose sum of squares starts at a chosen value, or at ε² if that is null."""

    eps: NonNegative
    initial_accumulator_value: NonNegative | None = 0.0

    @property
    def start(self) -> float:
        value = self.initial_accumulator_value
        return self.eps * self.eps if value is None else value
