"""What a robust aggregator must provide."""

from collections.abc import Iterable, Sequence
from typing import ClassVar

from gradwire_workers.backends import Array, Backend
from gradwire_workers.federation import pieces
from gradwire_workers.runtime.schema import Model


class AggregationMethod(Model):
    """Its fields are its settings. It gets each tensor as one flat array from each client."""

    name: ClassVar[str]

    @property
    def least_clients(self) -> int:
        """The fewest contributions for which its guarantee holds."""
        return 1

    def outvotes_one(self, clients: int) -> bool:
        """Whether one client among so many cannot drag the result along, however large its values."""
        return clients >= 3

    def scratch_bytes(self, clients: int) -> int:
        """The memory that it needs beside the contributions."""
        return 0

    def select(self, backend: Backend, tensors: Iterable[Sequence[Array]], clients: int) -> list[int] | None:
        """The indices of the clients that count, or None if it always uses them all."""
        return None

    def combine(self, backend: Backend, arrays: Sequence[Array], weights: list[float]) -> pieces.Values:
        """The aggregate of one tensor, from the arrays and weights of the clients that count."""
        raise NotImplementedError
