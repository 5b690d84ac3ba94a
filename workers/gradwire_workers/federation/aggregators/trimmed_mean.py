from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from gradwire_workers.backends import Array, Backend
from gradwire_workers.federation import pieces
from gradwire_workers.federation.aggregators.base import AggregationMethod
from gradwire_workers.federation.aggregators.shared import row_means, sorted_block


class TrimmedMean(AggregationMethod):
    """Each coordinate's mean without its smallest and largest values (Yin et al. 2018)."""

    name = "trimmed_mean"

    trim: Annotated[float, Field(ge=0, lt=0.5)] = Field(
        0.2, description="trimmed_mean: the share of values cut from each end; by default 0.2."
    )

    def outvotes_one(self, clients: int) -> bool:
        return self.trim > 0 and clients >= 3

    def combine(self, backend: Backend, arrays: Sequence[Array], weights: list[float]) -> pieces.Values:
        cut = int(self.trim * len(arrays))
        if self.outvotes_one(len(arrays)):
            cut = max(cut, 1)  # Rounding down must not leave a small round unprotected.
        return lambda part: row_means(sorted_block(backend, arrays, part), cut)
