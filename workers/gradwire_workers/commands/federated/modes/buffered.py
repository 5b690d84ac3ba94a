from gradwire.errors import Invalid
from gradwire_workers.commands.federated.modes.base import STALENESS_SETTINGS, Contribution
from gradwire_workers.commands.federated.modes.rounds import ROUND_SETTINGS, Rounds
from gradwire_workers.federation.settings import ModeTraits
from gradwire_workers.session.participants import Participant
from gradwire_workers.session.state import Session


class Buffered(Rounds):
    """FedBuff: a round takes contributions from any version, and the stale ones count for less."""

    name = "buffered"
    traits = ModeTraits({**ROUND_SETTINGS, **STALENESS_SETTINGS, "quorum": 10}, gathers=True)

    def admit(self, session: Session, request: Contribution, participant: Participant) -> None:
        if participant.staleness and request.inputs["parameters"]:
            raise Invalid(
                f"these parameters are {participant.staleness} version(s) stale, and the server no longer "
                "has their base; in buffered mode, send deltas or gradients"
            )
        super().admit(session, request, participant)
