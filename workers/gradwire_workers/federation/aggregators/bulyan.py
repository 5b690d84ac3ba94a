from collections.abc import Iterable, Sequence

import numpy as np

from gradwire_workers.backends import Array, Backend
from gradwire_workers.federation import pieces
from gradwire_workers.federation.aggregators.distances import ByDistance, squared_distances
from gradwire_workers.federation.aggregators.shared import row_means, row_medians, sorted_block


class Bulyan(ByDistance):
    """Krum picks clients one by one; then each coordinate's mean near its median (El Mhamdi et al. 2018)."""

    name = "bulyan"

    @property
    def least_clients(self) -> int:
        return 4 * self.attackers + 3

    def select(self, backend: Backend, tensors: Iterable[Sequence[Array]], clients: int) -> list[int]:
        distances = squared_distances(backend, tensors, clients)
        left = list(range(clients))
        picked = []
        for _ in range(clients - 2 * self.attackers):
            best = self.ranking(distances[np.ix_(left, left)])[0]
            picked.append(left.pop(best))
        return sorted(picked)

    def combine(self, backend: Backend, arrays: Sequence[Array], weights: list[float]) -> pieces.Values:
        xp = backend.xp
        dropped = 2 * self.attackers
        kept = len(arrays) - dropped

        def values(part: slice) -> Array:
            block = sorted_block(backend, arrays, part)
            median = row_medians(block)[:, None]
            # In a sorted row, the values nearest to the median form a window. It moves right by one for
            # each value that is farther away than the one which would replace it.
            starts = (median - block[:, :dropped] > block[:, kept:] - median).sum(axis=1)
            return row_means(xp.take_along_axis(block, starts[:, None] + xp.arange(kept), axis=1), cut=0)

        return values
