"""What a worker is asked to do."""

from dataclasses import dataclass

from gradwire.dtypes import Tensor
from gradwire_workers.commands.messages import Command
from gradwire_workers.session.arrays import Arrays
from gradwire_workers.session.state import Session
from gradwire_workers.store import journal
from gradwire_workers.store.blobs.payload import Payload


@dataclass(slots=True)
class Call:
    """A command with all that came with it. `digest` tells its repeats from other writes under its key."""

    command: Command
    payload: Payload | None = None
    ticket: journal.Ticket | None = None
    digest: int = 0
    past: tuple[Session, Arrays] | None = None  # the kept version that it asks for

    @property
    def body(self) -> Tensor | None:
        return self.payload.data if self.payload else None
