"""What the aggregators share that choose clients by the distances between their contributions."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from gradwire.dtypes import Tensor
from gradwire_workers.backends import Array, Backend
from gradwire_workers.federation import pieces
from gradwire_workers.federation.aggregators.base import AggregationMethod
from gradwire_workers.federation.clients import MOST_CLIENTS

_STRIP = 64


class ByDistance(AggregationMethod):
    attackers: Annotated[int, Field(ge=0, le=MOST_CLIENTS)] = Field(
        1, description="krum and bulyan: how many bad clients a round may hold; by default 1."
    )

    def outvotes_one(self, clients: int) -> bool:
        return self.attackers > 0

    def scratch_bytes(self, clients: int) -> int:
        return 4 * 8 * clients**2  # Four float64 matrices of distances are alive at once.

    def ranking(self, distances: Tensor) -> Tensor:
        """The clients, in order of their summed distances to the n − attackers − 2 nearest others."""
        nearest = max(1, len(distances) - self.attackers - 2)
        with np.errstate(over="ignore"):
            scores = np.sort(distances, axis=1)[:, 1 : nearest + 1].sum(axis=1)
        return np.argsort(scores, kind="stable")


def squared_distances(backend: Backend, tensors: Iterable[Sequence[Array]], clients: int) -> Tensor:
    """From inner products, in one pass. A pair's error depends on that pair alone, not on an outlier."""
    xp = backend.xp
    products = np.empty((clients, clients))
    total = xp.zeros((clients, clients))
    with np.errstate(all="ignore"):
        for arrays in tensors:
            for part in pieces.parts(backend, 0, arrays[0].size, clients):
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
