from collections.abc import Sequence

from gradwire_workers.backends import Array, Backend
from gradwire_workers.federation import pieces
from gradwire_workers.federation.aggregators.base import AggregationMethod
from gradwire_workers.federation.aggregators.shared import row_medians, sorted_block


class Median(AggregationMethod):
    """Each coordinate's median (Yin et al. 2018)."""

    name = "median"

    def outvotes_one(self, clients: int) -> bool:
        return clients >= 3

    def combine(self, backend: Backend, arrays: Sequence[Array], weights: list[float]) -> pieces.Values:
        return lambda part: row_medians(sorted_block(backend, arrays, part))
