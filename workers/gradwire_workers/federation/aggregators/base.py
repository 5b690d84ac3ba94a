"""What an aggregator other than the mean must provide."""

from collections.abc import Iterable, Mapping, Sequence
from typing import ClassVar, NamedTuple

from gradwire_workers.backends import Array, Backend
from gradwire_workers.federation import pieces
from gradwire_workers.runtime.schema import Model


class Client(NamedTuple):
    """What came with a contribution. A metric that was not finite is None."""

    name: str
    weight: float
    metrics: Mapping[str, float | None]


class AggregationMethod(Model):
    """Its fields are its settings. It gets each tensor as one flat array from each client."""

    name: ClassVar[str]

    @property
    def least_clients(self) -> int:
        """The fewest contributions for which its guarantee holds."""
        return 1

    def outvotes_one(self, clients: int) -> bool:
        """Whether one client among so many cannot drag the result along, however large its values."""
        return False

    def scratch_bytes(self, clients: int) -> int:
        """The memory that it needs beside the contributions."""
        return 0

    def admit(self, client: Client) -> None:
        """Raises `Invalid` to refuse a contribution as it comes, such as one that lacks a metric."""

    def select(self, backend: Backend, tensors: Iterable[Sequence[Array]], clients: int) -> list[int] | None:
        """The indices of the clients that count, or None if it always uses them all."""
        return None

    def weigh(
        self, backend: Backend, tensors: Iterable[Sequence[Array]], clients: Sequence[Client]
    ) -> list[float]:
        """The weight of each client's deltas in `combine`."""
        return [client.weight for client in clients]

    def combine(self, backend: Backend, arrays: Sequence[Array], weights: list[float]) -> pieces.Values:
        """The aggregate of one tensor, from the arrays and weights of the clients that count."""
        raise NotImplementedError

    def combine_buffer(
        self, backend: Backend, arrays: Sequence[Array], weights: list[float]
    ) -> pieces.Values:
        """The same for a float buffer, from every client's value and its own weight."""
        return self.combine(backend, arrays, weights)
