"""What a mode must provide. `contribution.decide` calls the first three methods, in order."""

import math
from typing import Any, ClassVar

from gradwire.errors import Invalid
from gradwire_workers.commands import checks, requests
from gradwire_workers.commands.decision import Decision, Request
from gradwire_workers.commands.messages import Reply
from gradwire_workers.federation.settings import ModeTraits
from gradwire_workers.session.participants import Participant
from gradwire_workers.session.state import Session

Contribution = Request[requests.Contribution]

# The settings of a mode that takes stale contributions, with their defaults.
STALENESS_SETTINGS = {"staleness_exponent": 0.5, "max_staleness": None}


class Mode:
    name: ClassVar[str]
    traits: ClassVar[ModeTraits]

    def staleness(self, session: Session, base_version: int | None) -> int:
        """How many versions the contribution is behind. It raises if that is too many."""
        if base_version is None:
            raise Invalid(
                "base_version is required: the version of the parameters that the client started from"
            )
        allowed = 0 if self.traits.synchronous else session.federation().max_staleness
        return checks.staleness(session, base_version, math.inf if allowed is None else allowed)

    def admit(self, session: Session, request: Contribution, participant: Participant) -> None:
        """Raises if this client, or this kind of contribution, may not come in now."""

    def contribute(
        self, session: Session, request: Contribution, participant: Participant, names: list[str], first: bool
    ) -> Decision:
        """What the named tensors do to the session. If `first`, they have just become its parameters."""
        raise NotImplementedError

    def reply(self, session: Session, request: Contribution, fields: dict[str, Any]) -> Reply:
        """The answer to a contribution, and to a repeat of it."""
        return Reply(200, fields)

    def memory_bytes(self, session: Session) -> int:
        """The most that it holds beside the model and the optimizer's state."""
        return 0
