"""Aggregators that bad clients cannot move far. Each reads a few thousand coordinates at a time.

Median and trimmed mean: Yin et al. 2018. Krum: Blanchard et al. 2017. Bulyan: El Mhamdi et al. 2018.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from gradwire.dtypes import Tensor
from gradwire_workers.backends import Array, Backend
from gradwire_workers.federation import pieces
from gradwire_workers.federation.settings import Aggregator
from gradwire_workers.federation.sums import shares

_STRIP = 64


def select(backend: Backend, aggregator: Aggregator, tensors: Iterable[Sequence[Array]], n: int) -> list[int]:
    """Which of n clients count, given each tensor's flat array from every one of them."""
    if aggregator.attackers is None:
        return list(range(n))
    distances = _squared_distances(backend, tensors, n)
    if aggregator.name == "krum":
        return sorted(_ranking(distances, aggregator.attackers)[: aggregator.keep].tolist())
    left = list(range(n))
    for _ in range(n - 2 * aggregator.attackers):
        del left[_ranking(distances[np.ix_(left, left)], aggregator.attackers)[0]]
    return sorted(set(range(n)) - set(left))


def combine(
    backend: Backend, aggregator: Aggregator, arrays: Sequence[Array], weights: list[float]
) -> pieces.Values:
    """The aggregate of one tensor, from the flat arrays of the selected clients."""
    xp = backend.xp
    n = len(arrays)
    if aggregator.name == "krum":
        factors = shares(weights)
        return lambda part: sum(a[part].astype(np.float64) * f for a, f in zip(arrays, factors, strict=True))

    def values(part: slice) -> Array:
        # With each coordinate's values side by side, the sort is vectorized.
        block = xp.ascontiguousarray(xp.stack([array[part] for array in arrays]).T)
        block.sort(axis=1)
        if aggregator.trim is not None:
            return _middle(block, _trimmed(aggregator.trim, n))
        median = _middle(block, (n - 1) // 2)
        if aggregator.attackers is None:
            return median
        return _nearest(xp, block, median, n - 2 * aggregator.attackers)

    return values


def _trimmed(trim: float, n: int) -> int:
    """How many values to drop at each end. Rounding down must not leave a small round unprotected."""
    least = 1 if trim and n >= 3 else 0
    return max(least, int(trim * n))


def _middle(block: Array, cut: int) -> Array:
    """The mean of each sorted row without `cut` values at either end."""
    columns = block.T[cut : block.shape[1] - cut]
    # In turn, since each backend's own `sum` has its own order.
    total = columns[0].astype(np.float64)
    for column in columns[1:]:
        total += column
    return total / len(columns)


def _nearest(xp: Any, block: Array, median: Array, count: int) -> Array:
    """The mean of the `count` values nearest to each sorted row's median, which lie next to each other."""
    spare = block.shape[1] - count
    centre = median[:, None]
    starts = (centre - block[:, :spare] > block[:, count:] - centre).sum(axis=1)
    return _middle(xp.take_along_axis(block, starts[:, None] + xp.arange(count), axis=1), 0)


def _squared_distances(backend: Backend, tensors: Iterable[Sequence[Array]], n: int) -> Tensor:
    """From inner products, in one pass. A pair's error depends on that pair alone, not on an outlier."""
    xp = backend.xp
    products = np.empty((n, n))
    total = xp.zeros((n, n))
    with np.errstate(all="ignore"):
        for arrays in tensors:
            for part in pieces.parts(backend, 0, arrays[0].size, n):
                block = xp.stack([array[part] for array in arrays], dtype=np.float64)
                total += _inner_products(xp, block)
        backend.download([total], [products])
        squares = products.diagonal()
        distances = squares[:, None] + squares - 2 * products
    # Only a client whose squares overflow makes these, and it is far from everyone.
    distances[~np.isfinite(distances)] = np.inf
    np.fill_diagonal(distances, 0)
    return distances.clip(0)


def _inner_products(xp: Any, block: Array) -> Array:
    rows, length = block.shape
    if xp is np and rows <= _STRIP and length % _STRIP == 0:
        # BLAS would share so small a product between threads, and on a busy machine wait 40 times as long.
        strips = block.reshape(rows, -1, _STRIP).transpose(1, 0, 2)
        return (strips @ strips.transpose(0, 2, 1)).sum(axis=0)
    return block @ block.T


def _ranking(distances: Tensor, attackers: int) -> Tensor:
    """Clients in order of their summed distances to the n − attackers − 2 nearest others."""
    nearest = max(1, len(distances) - attackers - 2)
    with np.errstate(over="ignore"):
        return np.argsort(np.sort(distances, axis=1)[:, 1 : nearest + 1].sum(axis=1), kind="stable")
