from collections.abc import Iterable, Sequence

from pydantic import Field

from gradwire_workers.backends import Array, Backend
from gradwire_workers.federation import pieces
from gradwire_workers.federation.aggregators.distances import ByDistance, squared_distances
from gradwire_workers.federation.aggregators.shared import weighted_sum
from gradwire_workers.federation.clients import Clients
from gradwire_workers.federation.sums import shares


class Krum(ByDistance):
    """The mean of the contributions that lie nearest to their neighbours (Blanchard et al. 2017)."""

    name = "krum"

    keep: Clients = Field(1, description="krum: how many are averaged. Above 1, it is Multi-Krum.")

    @property
    def least_clients(self) -> int:
        return max(2 * self.attackers + 3, self.keep)

    def select(self, backend: Backend, tensors: Iterable[Sequence[Array]], clients: int) -> list[int]:
        best = self.ranking(squared_distances(backend, tensors, clients))[: self.keep]
        return sorted(best.tolist())

    def combine(self, backend: Backend, arrays: Sequence[Array], weights: list[float]) -> pieces.Values:
        return weighted_sum(arrays, shares(weights))
