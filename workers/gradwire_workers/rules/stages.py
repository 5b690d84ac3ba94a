"""The steps of a rule that needs norms or matrix products.

Such a rule is a generator that yields these, so that a backend can take each step for many tensors at once.
"""

from collections.abc import Callable, Generator
from typing import Any

Value = Any  # an array, or the symbol that stands for one element while a rule is traced


class Begin:
    """Runs clipping, decay and the rule's `update`, with these arrays as its state."""

    def __init__(self, *arrays: Value) -> None:
        self.arrays = arrays


class Fused:
    """Runs `function(h, *arrays)`, which is elementwise and returns a new value for each array.

    `h` holds the rule's scalars and these further ones.
    """

    def __init__(self, function: Callable[..., tuple[Value, ...]], *arrays: Value, **scalars: float) -> None:
        self.function = function
        self.arrays = arrays
        self.scalars = scalars


class Norms:
    """Is answered with the Euclidean norm of each array."""

    def __init__(self, *arrays: Value) -> None:
        self.arrays = arrays


Stages = Generator[Begin | Fused | Norms, list[float], None]


def descend(h: Any, p: Value, direction: Value) -> tuple[Value, ...]:
    return p - h.length * direction, direction
