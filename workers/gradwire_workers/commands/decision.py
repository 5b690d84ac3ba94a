"""A command once read, and the outcome of judging it."""

from dataclasses import dataclass, field
from typing import Any

from gradwire.dtypes import Tensor
from gradwire_workers.commands.messages import Command
from gradwire_workers.federation.scores import Scores
from gradwire_workers.runtime.schema import Model
from gradwire_workers.session.arrays import Arrays, Inputs
from gradwire_workers.session.effects.step import Effect
from gradwire_workers.session.entry import Entry
from gradwire_workers.session.state import Session


@dataclass(slots=True)
class Request[F: Model]:
    """`arrays` are the session's, and deciding only reads them."""

    command: Command
    fields: F
    inputs: Inputs
    arrays: Arrays
    now: float
    past: tuple[Session, Arrays] | None = None  # the kept version that a rewind goes back to


@dataclass(slots=True)
class Decision:
    """An accepted write.

    `outcome` joins the reply, and is remembered for replays. `history` is the record of a version. The
    effects read the request's tensors, or else `derived`, which is then logged in their place. `deadline` is
    a time at which the session must be looked at, even if no request comes.
    """

    session: Session
    effects: list[Effect] = field(default_factory=list)
    status: int = 200
    outcome: dict[str, Any] = field(default_factory=dict)
    history: dict[str, Any] | None = None
    scores: Scores | None = None
    events: list[dict[str, Any]] = field(default_factory=list)
    derived: Inputs | None = None
    deadline: float | None = None
    backed_up_rows: bytes | None = None  # From a backup: the history, tokens and receipts to start with.
    backed_up_versions: list[tuple[Entry, Tensor]] = field(default_factory=list)  # Each as its snapshot.
    free_states: int = 1  # Room for this many snapshots must be left. With 0 it goes through on a full disk.

    def note(self, **facts: Any) -> None:
        """Adds to the version's record in the history."""
        self.history = (self.history or {}) | facts
