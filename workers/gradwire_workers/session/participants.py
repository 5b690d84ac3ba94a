"""The contributions to the open round. Adding one takes the same time however many there are."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import msgspec


class Participant(msgspec.Struct, frozen=True, array_like=True, gc=False):
    client: str
    weight: float
    staleness: int
    metrics: dict[str, float | None]
    left_out: list[str] = []  # the round's tensors that this contribution did not hold
    cut_from: float | None = None  # its norm, if `max_update_norm` scaled it down
    tag: str | None = None  # what its site calls the state that it made this contribution with


@dataclass(slots=True)
class _Arrivals:
    """Lists that only grow, so that each state of a round can be a view of their beginning."""

    items: list[tuple[str, Participant]] = field(default_factory=list)
    place_of_key: dict[str, int] = field(default_factory=dict)
    places_of_client: dict[str, list[int]] = field(default_factory=dict)
    first_places: list[int] = field(default_factory=list)  # of each client

    def append(self, key: str, participant: Participant) -> None:
        place = len(self.items)
        self.items.append((key, participant))
        self.place_of_key[key] = place
        if participant.client not in self.places_of_client:
            self.first_places.append(place)
        self.places_of_client.setdefault(participant.client, []).append(place)


class Participants(Mapping[str, Participant]):
    """An immutable mapping in order of arrival. It is stored as a plain one."""

    __slots__ = ("_arrivals", "_count")

    def __init__(self, given: Mapping[str, Participant] | None = None) -> None:
        self._arrivals = _Arrivals()
        for key, participant in (given or {}).items():
            self._arrivals.append(key, participant)
        self._count = len(self._arrivals.items)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[str]:
        return (key for key, _ in self._arrivals.items[: self._count])

    def __getitem__(self, key: str) -> Participant:
        place = self._arrivals.place_of_key[key]
        if place >= self._count:
            raise KeyError(key)
        return self._arrivals.items[place][1]

    def __or__(self, more: Mapping[str, Participant]) -> Participants:
        # An empty one may be the default that all sessions share. A refused write may have grown the lists.
        if not self or len(self._arrivals.items) != self._count or any(key in self for key in more):
            return Participants({**self, **more})
        grown = Participants()
        grown._arrivals = self._arrivals
        for key, participant in more.items():
            grown._arrivals.append(key, participant)
        grown._count = self._count + len(more)
        return grown

    def added_to(self, earlier: Participants) -> dict[str, Participant] | None:
        """What has come since `earlier`, or None if this is not simply a later state of it."""
        if self._arrivals is not earlier._arrivals or self._count < earlier._count:
            return None
        return dict(self._arrivals.items[earlier._count : self._count])

    def of_client(self, client: str) -> list[Participant]:
        places = self._arrivals.places_of_client.get(client, ())
        return [self._arrivals.items[place][1] for place in places if place < self._count]

    def client_count(self) -> int:
        return bisect_left(self._arrivals.first_places, self._count)

    def clients(self) -> list[str]:
        """Each once."""
        places = self._arrivals.first_places[: self.client_count()]
        return [self._arrivals.items[place][1].client for place in places]


def decoded(_: type, stored: object) -> Participants:
    """msgspec's `dec_hook` for a session."""
    return Participants(msgspec.convert(stored, dict[str, Participant]))
