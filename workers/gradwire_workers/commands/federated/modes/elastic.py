from collections import Counter
from typing import Any

from msgspec.structs import replace

from gradwire import codec
from gradwire.dtypes import is_float
from gradwire.errors import Conflict, Invalid
from gradwire_workers.commands.decision import Decision
from gradwire_workers.commands.federated.modes.base import Contribution
from gradwire_workers.commands.federated.modes.fedasync import FedAsync, move_towards
from gradwire_workers.commands.messages import Reply
from gradwire_workers.federation.settings import ModeTraits
from gradwire_workers.session.arrays import state_name
from gradwire_workers.session.effects.federated import KeepPulls
from gradwire_workers.session.participants import Participant
from gradwire_workers.session.state import Session


class Elastic(FedAsync):
    """Elastic averaging: the model moves towards the client, and the client as far towards the model."""

    name = "elastic"
    traits = ModeTraits({"alpha": 0.1, "kept_replies": None})

    def staleness(self, session: Session, base_version: int | None) -> int:
        return 0 if base_version is None else super().staleness(session, base_version)

    def admit(self, session: Session, request: Contribution, participant: Participant) -> None:
        if not request.inputs["parameters"] or request.inputs["buffers"]:
            raise Invalid("in elastic mode a contribution is the client's own `parameters`, buffers included")

    def contribute(
        self, session: Session, request: Contribution, participant: Participant, names: list[str], first: bool
    ) -> Decision:
        if first:
            return super().contribute(session, request, participant, names, first)
        decision = move_towards(session, request, participant, names, pulls=True)
        slot = _free_slot(session, participant.client)
        replies = session.replies | {slot: (decision.session.version, participant.client)}
        decision.session = replace(decision.session, replies=replies)
        decision.effects.append(KeepPulls(slot))
        return decision

    def reply(self, session: Session, request: Contribution, fields: dict[str, Any]) -> Reply:
        """The client's parameters, less the pull that they had on the model."""
        if request.command.minimal:
            return Reply(200, fields)
        version = fields.get("applied_version", session.version)
        slot = next((slot for slot, (made, _) in session.replies.items() if made == version), None)
        if slot is None and version:
            raise Conflict(
                f"this contribution was applied as version {version}, but its reply is no longer kept; go on "
                "from the client's own parameters, and raise federation.kept_replies",
                version=session.version,
            )
        given = request.inputs.on_device("parameters", session)
        body, views = codec.allocate(fields, codec.Layout.of({name: session.tensors[name] for name in given}))
        for name, own in given.items():
            if slot is not None and is_float(own.dtype) and not session.tensors[name].frozen:
                own = own.reshape(-1) + request.arrays["held"][state_name(slot, name)].reshape(-1)
            request.arrays.backend.download([own], [views[name]])
        return Reply(200, fields, body)

    def memory_bytes(self, session: Session) -> int:
        return session.kept_replies() * session.contribution_bytes()


def _free_slot(session: Session, client: str) -> str:
    """A new slot, or else the oldest. A client may yet ask for its latest reply again, so those go last."""
    if len(session.replies) < session.kept_replies():
        return str(len(session.replies))
    oldest_first = sorted(session.replies, key=session.replies.__getitem__)
    kept = Counter(owner for _, owner in session.replies.values())
    for slot in oldest_first:
        _, owner = session.replies[slot]
        if owner == client or kept[owner] > 1:  # A newer reply supersedes this one.
            return slot
    return oldest_first[0]
