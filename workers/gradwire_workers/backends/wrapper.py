"""The arithmetic around a rule's own: clipping, noise and decay before it; caution and averaging after."""

from typing import Any, NamedTuple

import numpy as np

from gradwire_workers.rules import Rule
from gradwire_workers.rules.stages import Function, Value


class Wrapper(NamedTuple):
    """Its methods take the parameter, the gradient, any noise, the function's arrays and any average."""

    clipped: bool
    scaled: bool
    noisy: bool
    decayed: bool  # an earlier stage has shrunk the parameter
    cautious: bool
    averaged: bool

    def move(self, rule: Rule, function: Function, h: Any, p: Value, *rest: Value) -> tuple[Value, ...]:
        """A new value for every array."""
        given = rest[: 1 + self.noisy]
        arrays = rest[len(given) : len(rest) - self.averaged]
        shrunk, g = rule.decay(h, p, self._gradient(rule, h, *given))
        if not self.decayed:
            p = shrunk
        if self.cautious:
            change, *new = _change(function, h, g, *arrays)
            p = p + change * np.where(_descends(change, g), h.cautious_gain, 0)
        else:
            p, *new = function(h, p, g, *arrays)
        if self.averaged:
            new.append(average(h, rest[-1], p)[0])
        return p, *given, *new

    def terms(self, rule: Rule, function: Function, h: Any, p: Value, *rest: Value) -> tuple[Value, ...]:
        """The function's terms. If it is `cautious`, the one term is 1 wherever the function descends."""
        given = rest[: 1 + self.noisy]
        arrays = rest[len(given) :]
        _, g = rule.decay(h, p, self._gradient(rule, h, *given))
        if self.cautious:
            change, *_ = _change(function, h, g, *arrays)
            return (np.where(_descends(change, g), 1, 0),)
        return function(h, p, g, *arrays)

    def _gradient(self, rule: Rule, h: Any, g: Value, noise: Value = None) -> Value:
        if self.clipped:
            g = np.minimum(np.maximum(g, -h.clip_value), h.clip_value)
        if self.scaled:
            g = g * h.clip_scale
        if self.noisy:
            g = g + noise
        return -g if rule.maximize else g


def average(h: Any, mean: Value, p: Value) -> tuple[Value, ...]:
    return mean + h.average_share * (p - mean), p


def _change(function: Function, h: Any, g: Value, *arrays: Value) -> tuple[Value, ...]:
    # From 0, because the difference of two parameters would lose a small step to rounding.
    return function(h, 0.0, g, *arrays)


def _descends(change: Value, g: Value) -> Value:
    # Not by their product, which can underflow.
    return ((change < 0) & (g > 0)) | ((change > 0) & (g < 0))
