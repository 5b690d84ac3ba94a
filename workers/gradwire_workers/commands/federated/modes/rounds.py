from typing import Any

from gradwire_workers.commands.decision import Decision
from gradwire_workers.commands.federated import joining
from gradwire_workers.commands.federated.modes.base import Contribution, Mode
from gradwire_workers.federation.settings import ModeTraits
from gradwire_workers.session.participants import Participant
from gradwire_workers.session.state import Session

ROUND_SETTINGS: dict[str, Any] = {
    "quorum": None,
    "min_clients": None,
    "deadline_s": None,
    "aggregator": {},
    "privacy": None,
    "cohort": None,
    "max_weight": None,
}


class Rounds(Mode):
    """All contributions start from one version, and the model moves when their round closes."""

    name = "rounds"
    traits = ModeTraits({**ROUND_SETTINGS, "sample": None, "secure": None}, gathers=True, synchronous=True)

    def admit(self, session: Session, request: Contribution, participant: Participant) -> None:
        joining.admit(session, participant.client, has_token=request.command.client is not None)

    def contribute(
        self, session: Session, request: Contribution, participant: Participant, names: list[str], first: bool
    ) -> Decision:
        return joining.join(session, request, participant, names)

    def memory_bytes(self, session: Session) -> int:
        federation = session.federation()
        method = federation.method()
        if method is None:
            return session.contribution_bytes(itemsize=8)  # The running sums are float64.
        clients = federation.quorum or 0
        return clients * session.contribution_bytes() + method.scratch_bytes(clients)
