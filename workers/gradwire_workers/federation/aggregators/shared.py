"""Sums and order statistics of a few thousand coordinates at a time."""

from collections.abc import Sequence

import numpy as np

from gradwire_workers.backends import Array, Backend
from gradwire_workers.federation import pieces


def weighted_sum(arrays: Sequence[Array], factors: Sequence[float]) -> pieces.Values:
    pairs = list(zip(arrays, factors, strict=True))
    return lambda part: sum(array[part].astype(np.float64) * factor for array, factor in pairs)


def sorted_block(backend: Backend, arrays: Sequence[Array], part: slice) -> Array:
    """A row for each coordinate in `part`, which holds the clients' values in order."""
    # With each coordinate's values side by side in memory, the sort is vectorized.
    block = backend.xp.ascontiguousarray(backend.xp.stack([array[part] for array in arrays]).T)
    block.sort(axis=1)
    return block


def row_means(block: Array, cut: int) -> Array:
    """The mean of each sorted row, without `cut` values at either end."""
    columns = block.T[cut : block.shape[1] - cut]
    # The columns are added one by one, because each backend's own `sum` has its own order of rounding.
    total = columns[0].astype(np.float64)
    for column in columns[1:]:
        total += column
    return total / len(columns)


def row_medians(block: Array) -> Array:
    return row_means(block, cut=(block.shape[1] - 1) // 2)
