"""The base of aggregators that scale each delta by one number."""

import math
from collections.abc import Iterable, Sequence

from gradwire_workers.backends import Array, Backend
from gradwire_workers.federation import pieces
from gradwire_workers.federation.aggregators.base import AggregationMethod, Client
from gradwire_workers.federation.aggregators.shared import weighted_sum
from gradwire_workers.federation.sums import shares


class WeightedSum(AggregationMethod):
    """The sum of each client's delta times its factor. Buffers take the mean under the clients' weights."""

    def factors(self, clients: Sequence[Client], norms: Sequence[float]) -> Sequence[float]:
        """One number a client. `norms` are those of their deltas, over all optimized tensors."""
        raise NotImplementedError

    def weigh(
        self, backend: Backend, tensors: Iterable[Sequence[Array]], clients: Sequence[Client]
    ) -> list[float]:
        squares = [0.0] * len(clients)
        for arrays in tensors:
            # A tensor that a client left out is a broadcast zero, and the backends read whole arrays.
            own = backend.sum_squares([backend.xp.ascontiguousarray(array) for array in arrays])
            squares = [total + square for total, square in zip(squares, own, strict=True)]
        return [float(factor) for factor in self.factors(clients, list(map(math.sqrt, squares)))]

    def combine(self, backend: Backend, arrays: Sequence[Array], weights: list[float]) -> pieces.Values:
        return weighted_sum(arrays, weights)

    def combine_buffer(
        self, backend: Backend, arrays: Sequence[Array], weights: list[float]
    ) -> pieces.Values:
        return weighted_sum(arrays, shares(weights))
