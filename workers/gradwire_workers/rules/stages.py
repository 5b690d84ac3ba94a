"""The steps of a rule that needs sums, norms or matrix products.

Such a rule is a generator that yields these, so that a backend can take each step for many tensors at once.
A stage's `function` is elementwise, and is traced as `update` is. Its `h` holds the rule's scalars and the
stage's own.
"""

from collections.abc import Callable, Generator, Hashable
from typing import Any

Value = Any  # an array, or the symbol that stands for one element while a rule is traced
Function = Callable[..., tuple[Value, ...]]
Row = tuple[float, ...]


class Begin:
    """Runs clipping, decay and the rule's `update`, with these arrays as its state."""

    def __init__(self, *arrays: Value) -> None:
        self.arrays = arrays


class Traced:
    def __init__(self, function: Function, *arrays: Value, **scalars: float) -> None:
        self.function = function
        self.arrays = arrays
        self.scalars = scalars


class Fused(Traced):
    """Runs `function(h, *arrays)`, which returns a new value for each array."""


class Sums(Traced):
    """Is answered with the sum of each term that `function(h, p, g, *arrays)` returns. It writes nothing."""


class Move(Traced):
    """Runs `function(h, p, g, *arrays)`, which returns the parameter's last value and one for each array.

    It applies weight decay, unless `Begin` has.
    """


class Norms:
    """Is answered with the Euclidean norm of each array."""

    def __init__(self, *arrays: Value) -> None:
        self.arrays = arrays


class AxisSums:
    """Is answered with the sums of a contiguous array along each of these axes, which stay with length 1."""

    def __init__(self, array: Value, *axes: int) -> None:
        self.array = array
        self.axes = axes


class Stacked:
    """Is answered with `function(array, *settings)`, where the array has a new first axis.

    Along that axis, a backend may stack the arrays of a step that have the same shape, function and settings.
    """

    def __init__(self, function: Callable[..., Value], array: Value, *settings: Hashable) -> None:
        self.function = function
        self.array = array
        self.settings = settings


class Across:
    """Meets the other tensors of the session's step that yield the same `combine`.

    Each brings a row of numbers. All are answered with `combine(rows)`, for the rows in sorted order.
    """

    def __init__(self, combine: Callable[[list[Row]], Any], *row: float) -> None:
        self.combine = combine
        self.row = row


Stages = Generator[Begin | Fused | Sums | Move | Norms | AxisSums | Stacked | Across, Any]


def descend(h: Any, p: Value, g: Value, direction: Value) -> tuple[Value, ...]:
    return p - h.length * direction, direction
