"""Ending the open round, steering it by hand, and changing settings under it."""

from msgspec.structs import replace

from gradwire.errors import Conflict, Invalid
from gradwire_workers.commands import checks, requests
from gradwire_workers.commands.decision import Decision, Request
from gradwire_workers.commands.federated import aggregate, budget
from gradwire_workers.commands.federated.clock import is_short_draw, next_look_at
from gradwire_workers.commands.federated.quorum import cohort_of, is_secret
from gradwire_workers.federation.clients import MOST_NAMED
from gradwire_workers.federation.settings import Federation
from gradwire_workers.runtime.schema import quoted
from gradwire_workers.session.effects.federated import Release
from gradwire_workers.session.state import Abandoned, Session

# What may change while a round has contributions: none of these touches what is already summed.
_ADJUSTABLE = {"quorum", "min_clients", "deadline_s", "cohort", "max_staleness", "config"}
SHORT_DRAW = "too few of the clients that were drawn came in time"


def steer(session: Session, request: Request[requests.Steer]) -> Decision:
    fields = request.fields
    checks.require_same(session, fields.session_id)
    federation = session.federation()
    if not federation.traits.gathers:
        raise Conflict(f"a session in {federation.mode} mode has no rounds")
    checks.staleness(session, fields.base_version, 0)
    require_not_unmasking(session)
    if fields.action == "abandon":
        return abandon(session, request.now, "abandoned by hand")
    if fields.action == "close":
        _require_closable(session)
        after = replace(session, round=replace(session.round, closing=True))
    else:
        federation.check_cohort(fields.cohort, "cohort")
        after = replace(session, cohort=fields.cohort and list(dict.fromkeys(fields.cohort)))
        _require_members(after)
    return Decision(after, deadline=next_look_at(after, request.now))


def require_not_unmasking(session: Session) -> None:
    """Abandoning a round once its shares are in would give a second sum over nearly the same sites."""
    if session.secure_progress.phase == "unmask":
        raise Conflict("the secure round is being unmasked, and must end by itself; try again after it")


def _require_closable(session: Session) -> None:
    if is_secret(session):
        raise Conflict("a private round that is sampled by rate closes only at its deadline")
    least = max(session.federation().least_clients, session.secure_progress.threshold)
    if len(session.participants) < least:
        raise Conflict(
            f"the round has {len(session.participants)} contribution(s), and needs at least "
            f"{least} to close; wait, or abandon it"
        )


def _require_members(session: Session) -> None:
    cohort = cohort_of(session)
    if cohort is None:
        return
    if outside := set(session.participants.clients()) - set(cohort):
        raise Conflict(
            f"client {quoted(min(outside))} has contributed, and the new cohort leaves it out; "
            "include it, or abandon the round first"
        )


def close(session: Session, request: Request[requests.Close]) -> Decision:
    if request.fields.failure is not None:
        return give_up(session, request.now, request.fields.failure)
    if is_short_draw(session):
        return abandon(session, request.now, SHORT_DRAW)
    return closed(aggregate.of_round(session, request.arrays, request.now))


def closed(step: Decision) -> Decision:
    """The round's step, with the next round begun."""
    step.note(round=step.session.round.number)
    step.session = replace(_next(step.session), cohort=None)
    step.effects.append(Release())
    return step


def give_up(session: Session, now: float, failure: str) -> Decision:
    """Abandons a round whose result could not be applied."""
    # The overflow tells something about the noised result, so the round costs privacy all the same.
    if session.federation().privacy and not is_secret(session):
        session = budget.charged(session)
    return abandon(session, now, failure)


def abandon(session: Session, now: float, reason: str) -> Decision:
    """The model and its version stay, so the same clients may contribute again, and so does the cohort."""
    session = budget.forfeited(session)
    clients = session.participants.clients()
    record = {
        "round": session.round.number,
        "time": now,
        "reason": reason,
        "participants": clients[:MOST_NAMED],
    }
    after = replace(_next(session), abandoned=Abandoned(session.round.number, now, reason, clients))
    return Decision(after, [Release()], history={"abandoned": [record]} if session.tensors else None)


def _next(session: Session) -> Session:
    previous = session.participants.clients() or session.previous_clients
    return replace(session.with_empty_round(session.round.number + 1), previous_clients=previous, draw=None)


def reconfigure(before: Session, after: Session, now: float) -> Decision:
    """A change of a running session's settings, if its open round and its clients' privacy allow it."""
    old = before.policy.settings.federation
    new = after.policy.settings.federation
    if old is None or old == new:
        return Decision(after)
    budget.require_kept(before, after.policy)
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
    # A change may end a round that has no contributions, and a look too many does no harm.
    return Decision(after, deadline=next_look_at(after, now) if new.secure or not after.secure_keys else None)
