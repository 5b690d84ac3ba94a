"""Ending the open round, steering it by hand, and changing settings under it."""

import msgspec
from msgspec.structs import replace

from gradwire.errors import Conflict, Invalid
from gradwire_workers.commands import checks, requests
from gradwire_workers.commands.decision import Decision, Request
from gradwire_workers.commands.federated import aggregate
from gradwire_workers.commands.federated.quorum import (
    clients_of,
    cohort_of,
    next_look_at,
)
from gradwire_workers.federation import privacy
from gradwire_workers.federation.settings import Federation
from gradwire_workers.runtime.schema import quoted
from gradwire_workers.session.effects.federated import Release
from gradwire_workers.session.state import Abandoned, Round, Session

# What may change while a round has contributions: none of these touches what is already summed.
_ADJUSTABLE = {"quorum", "min_clients", "deadline_s", "cohort", "max_staleness"}


def steer(session: Session, request: Request[requests.Steer]) -> Decision:
    fields = request.fields
    federation = session.federation()
    if not federation.traits.gathers:
        raise Conflict(f"a session in {federation.mode} mode has no rounds")
    checks.staleness(session, fields.base_version, 0)
    if fields.action == "abandon":
        return abandon(session, request.now, "abandoned by hand")
    if fields.action == "close":
        if len(session.participants) < federation.least_clients:
            raise Conflict(
                f"the round has {len(session.participants)} contribution(s), and needs at least "
                f"{federation.least_clients} to close; wait, or abandon it"
            )
        after = replace(session, round=replace(session.round, closing=True))
    else:
        federation.check_cohort(fields.cohort, "cohort")
        after = replace(session, cohort=fields.cohort and list(dict.fromkeys(fields.cohort)))
        _require_members(after)
    return Decision(after, deadline=next_look_at(after, request.now))


def _require_members(session: Session) -> None:
    cohort = cohort_of(session)
    if cohort is None:
        return
    if outside := set(clients_of(session)) - set(cohort):
        raise Conflict(
            f"client {quoted(min(outside))} has contributed, and the new cohort leaves it out; "
            "include it, or abandon the round first"
        )


def close(session: Session, request: Request[requests.Close]) -> Decision:
    if request.fields.failure is not None:
        # The overflow tells something about the noised result, so the round costs privacy all the same.
        if private := session.federation().privacy:
            session = replace(session, spent=privacy.spend(session.spent, private))
        return abandon(session, request.now, request.fields.failure)
    decision = aggregate.of_round(session, request.arrays)
    decision.session = replace(_next(decision.session), cohort=None)
    decision.effects.append(Release())
    decision.note(round=session.round.number)
    return decision


def abandon(session: Session, now: float, reason: str) -> Decision:
    """The model and its version stay, so the same clients may contribute again, and so does the cohort."""
    record = Abandoned(session.round.number, now, reason, clients_of(session))
    history = {"abandoned": [msgspec.to_builtins(record)]} if session.tensors else None
    return Decision(replace(_next(session), abandoned=record), [Release()], history=history)


def _next(session: Session) -> Session:
    previous = clients_of(session) or session.previous_clients
    return replace(
        session,
        round=Round(session.round.number + 1),
        participants={},
        round_names=[],
        previous_clients=previous,
    )


def reconfigure(before: Session, after: Session, now: float) -> Decision:
    """A change of a running session's settings, if its open round and its clients' privacy allow it."""
    old = before.policy.settings.federation
    new = after.policy.settings.federation
    if old is None or old == new:
        return Decision(after)
    if old.privacy and not (new and new.privacy):
        raise Invalid("federation.privacy cannot be turned off in a running session; fork it instead")
    if new is None or new.mode != old.mode:
        if before.participants:
            raise Conflict("the round has contributions; close or abandon it before changing the mode")
        return Decision(replace(after, cohort=None, replies={}), [Release()])
    changed = {name for name in Federation.model_fields if getattr(old, name) != getattr(new, name)}
    fixed = changed - _ADJUSTABLE
    if before.participants and fixed:
        raise Conflict(f"the round has contributions; close or abandon it before changing {min(fixed)}")
    if len(after.replies) > after.kept_replies():
        return Decision(replace(after, replies={}), [Release()])
    new.check_cohort(after.cohort, "the round's cohort")
    _require_members(after)
    return Decision(after, deadline=next_look_at(after, now))
