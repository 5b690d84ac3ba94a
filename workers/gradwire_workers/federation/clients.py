"""How clients are named and counted."""

from functools import lru_cache
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

MOST_CLIENTS = 100_000
MOST_NAMED = 256  # A record in the history names its clients up to this many, and otherwise counts them.


def _as_text(name: Any) -> Any:
    return str(name) if type(name) is int else name


ClientName = Annotated[str, Field(min_length=1, max_length=200), BeforeValidator(_as_text)]
Cohort = Annotated[list[ClientName], Field(max_length=MOST_CLIENTS)]
Clients = Annotated[int, Field(ge=1, le=MOST_CLIENTS)]


class _ByIdentity:
    """Makes a list a cache's key without reading it."""

    def __init__(self, clients: list[str]) -> None:
        self.clients = clients

    def __hash__(self) -> int:
        return id(self.clients)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other.clients is self.clients


@lru_cache(256)
def _as_set(listed: _ByIdentity) -> frozenset[str]:
    return frozenset(listed.clients)


def is_among(client: str, clients: list[str]) -> bool:
    """`client in clients`, in constant time for a list that is asked about often and never changes."""
    return client in (clients if len(clients) <= MOST_NAMED else _as_set(_ByIdentity(clients)))
