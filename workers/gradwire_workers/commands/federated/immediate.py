"""The modes in which each contribution moves the model at once: FedAsync and elastic averaging."""

from typing import Any

from msgspec.structs import replace

from gradwire import codec
from gradwire.dtypes import is_float
from gradwire.errors import Conflict
from gradwire_workers.commands import requests
from gradwire_workers.commands.decision import Decision, Request
from gradwire_workers.commands.federated import aggregate
from gradwire_workers.commands.messages import Reply
from gradwire_workers.federation import pieces
from gradwire_workers.federation.sums import Term
from gradwire_workers.session import terms
from gradwire_workers.session.arrays import state_name
from gradwire_workers.session.effects.federated import KeepPulls
from gradwire_workers.session.state import Participant, Session

RECEIVED = {"received": 1, "quorum": 1}


def apply(
    session: Session, request: Request[requests.Contribution], participant: Participant, names: list[str]
) -> Decision:
    federation = session.federation()
    backend = request.arrays.backend
    elastic = federation.mode == "elastic"
    rate = (federation.alpha or 1.0) * federation.damping(participant.staleness)
    derived = aggregate.allocate(session, backend, names, pulls=elastic)
    for name, term in terms.of(session, request.arrays, request.inputs, request.fields.block_size, names):
        info = session.tensors[name]
        stored = request.arrays["parameters"][name].reshape(-1)
        if not info.buffer:
            pieces.fill(backend, derived["gradients"][name], term, -rate)
        elif is_float(info.dtype):
            pieces.fill(backend, derived["parameters"][name], _between(Term(backend, stored), term, rate))
            if elastic:
                pieces.fill(backend, derived["pulls"][name], Term(backend, term.value, stored), -rate)
        else:
            backend.download([backend.xp.maximum(stored, term.value)], [derived["parameters"][name]])
    decision = aggregate.step(session, derived, [participant])
    decision.outcome = RECEIVED
    if elastic:
        slot = _free_slot(session, participant.client)
        replies = session.replies | {slot: (decision.session.version, participant.client)}
        decision.session = replace(decision.session, replies=replies)
        decision.effects.append(KeepPulls(slot))
    return decision


def _between(start: Term, end: Term, rate: float) -> pieces.Values:
    # As two positive shares, so that a variance cannot round to below zero.
    return lambda part: start(part, 1 - rate) + end(part, rate)


def _free_slot(session: Session, client: str) -> str:
    """A new slot, or else the oldest. A client's latest reply, which it may yet ask for again, goes last."""
    if len(session.replies) < session.kept_replies():
        return str(len(session.replies))
    oldest_first = sorted(session.replies, key=session.replies.__getitem__)
    latest = {session.replies[slot][1]: slot for slot in oldest_first} | {client: ""}
    return next((slot for slot in oldest_first if latest[session.replies[slot][1]] != slot), oldest_first[0])


def elastic_reply(session: Session, request: Request[Any], fields: dict[str, Any]) -> Reply:
    """The client's parameters less the pull that they had on the model, for a repeat as for the first."""
    version = fields.get("applied_version", session.version)
    backend = request.arrays.backend
    slot = next((slot for slot, (made, _) in session.replies.items() if made == version), None)
    if slot is None and version:
        raise Conflict(
            f"this contribution was applied as version {version}, but its reply is no longer kept; go on "
            "from the client's own parameters, and raise federation.kept_replies",
            version=session.version,
        )
    given = request.inputs.on_device("parameters", session)
    infos = {name: session.tensors[name] for name in given}
    body, views = codec.allocate(fields, {name: (info.dtype, info.shape) for name, info in infos.items()})
    for name, own in given.items():
        if slot is not None and is_float(own.dtype) and not infos[name].frozen:
            own = own.reshape(-1) + request.arrays["held"][state_name(slot, name)].reshape(-1)
        backend.download([own], [views[name]])
    return Reply(200, fields, body)
