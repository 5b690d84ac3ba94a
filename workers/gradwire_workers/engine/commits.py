"""What a write stores beside its log entry: the fields of the session's head, a receipt and its history."""

from typing import Any

from gradwire_workers.commands.decision import Decision
from gradwire_workers.commands.federated import sampling
from gradwire_workers.engine.call import Call
from gradwire_workers.engine.resident import Resident
from gradwire_workers.session.entry import Entry
from gradwire_workers.store import journal
from gradwire_workers.store.records import Receipt, new_head


def describe(resident: Resident, call: Call, decision: Decision, entry: Entry, now: float) -> journal.Write:
    history = None
    if decision.history is not None:
        history = {"version": decision.session.version, "time": now, **decision.history}
    return journal.Write(
        base=resident.head,
        head=new_head(),
        position=resident.position + 1,
        entry=entry,
        fields=_head_fields(resident, decision, now),
        key=call.command.key,
        receipt=_receipt(resident, call, decision, now),
        forget=resident.expired_receipts(now, call.command.key),
        history=history,
        events=decision.events,
        scores=decision.scores,
        ticket=call.ticket,
    )


def _head_fields(resident: Resident, decision: Decision, now: float) -> dict[str, Any]:
    """What lists, long polls and the patrol read of a session without loading it."""
    session = decision.session
    fields: dict[str, Any] = {
        "version": session.version if session.tensors else -1,
        "step": session.step,
        "updated": now,
    }
    is_revised = (session.id, session.revisions) != (resident.session.id, resident.session.revisions)
    if is_revised or session.policy.settings.federation:
        fields["turn"] = session.turn()
        fields["idle"] = int(sampling.awaits_first_request(session))
    if decision.deadline is not None or (resident.deadline and not session.is_round_open):
        fields["deadline"] = decision.deadline or 0.0
    if session.labels_expire != resident.session.labels_expire:
        fields["labels_expire"] = session.labels_expire
    ttl_s = session.policy.settings.ttl_s
    if ttl_s or session.settings != resident.session.settings:
        fields["expires"] = now + ttl_s if ttl_s else 0
    return fields


def _receipt(resident: Resident, call: Call, decision: Decision, now: float) -> Receipt:
    command = call.command
    session = decision.session
    outcome = {**decision.outcome, "applied_version": session.version}
    receipt = Receipt(command.sequence, call.digest, now, decision.status, outcome, command.if_exists)
    if session.id == resident.session.id and session.version != resident.session.version:
        receipt.made = session.version
    elif session.participants is not resident.session.participants or session.round.closing:
        receipt.joined = session.version + 1 if session.participants else None
    return receipt
