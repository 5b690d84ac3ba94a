"""The open round: joining it, closing it, abandoning it and describing it."""

import math
from typing import Any

import msgspec
from msgspec.structs import replace

from gradwire.errors import AlreadyContributed, Conflict, Invalid, NotFinite, NotInCohort
from gradwire_workers.commands import checks, requests
from gradwire_workers.commands.decision import Decision, Request
from gradwire_workers.commands.federated import aggregate
from gradwire_workers.federation import privacy
from gradwire_workers.federation.settings import MOST_CLIENTS, Federation, Privacy
from gradwire_workers.runtime.schema import quoted
from gradwire_workers.session import terms
from gradwire_workers.session.effects.federated import Accumulate, KeepContribution, Release
from gradwire_workers.session.state import Abandoned, Participant, Round, Session

# What may change while a round has contributions: none of these touches what is already summed.
_ADJUSTABLE = {"quorum", "min_clients", "deadline_s", "cohort", "max_staleness"}


def _distinct(federation: Federation) -> bool:
    """Whether a client counts once. Privacy and the robust aggregators both bound one client's influence."""
    return federation.mode == "rounds" or federation.robust or federation.privacy is not None


def _cohort(session: Session) -> list[str] | None:
    return session.federation().cohort if session.cohort is None else session.cohort


def _quorum(session: Session) -> int | None:
    federation = session.federation()
    cohort = _cohort(session)
    if cohort and _distinct(federation):
        return min(len(cohort), federation.quorum or MOST_CLIENTS)
    return federation.quorum


def _min_clients(session: Session) -> int:
    """How many distinct clients the deadline needs."""
    federation = session.federation()
    needed = federation.min_clients
    if needed is None:
        quorum = _quorum(session) or MOST_CLIENTS
        # A round of one would publish that client's update, and a minority could choose a median.
        safe = max(3, quorum // 2 + 1) if federation.robust else 2
        needed = min(safe, quorum, len(_cohort(session) or ()) or MOST_CLIENTS)
    return max(needed, federation.least_clients)


def _most_each(session: Session, has_token: bool) -> int | None:
    """How many contributions one client may have in the round, if there is a limit."""
    federation = session.federation()
    cohort = _cohort(session)
    if _distinct(federation):
        return 1
    if not has_token or federation.quorum is None or (cohort and len(cohort) == 1):
        return None
    # A site that filled all but one place could subtract its own updates, and see the other site's.
    return math.ceil(federation.quorum / 2)


def _deadline(session: Session) -> float | None:
    deadline_s = session.federation().deadline_s
    return session.round.opened + deadline_s if deadline_s and session.participants else None


def is_due(session: Session, now: float) -> bool:
    """Whether a round that has contributions must close."""
    received = len(session.participants)
    deadline = _deadline(session)
    if session.round.closing or received >= (_quorum(session) or MOST_CLIENTS):
        return True
    if deadline is None or now < deadline:
        return False
    return len({p.client for p in session.participants.values()}) >= _min_clients(session)


def next_look_at(session: Session, now: float) -> float | None:
    """When the fleet must look at the session. A close that is due gets one too, in case of a crash."""
    if not session.participants:
        return None
    return now if is_due(session, now) else _deadline(session)


def admit(session: Session, client: str, has_token: bool) -> None:
    cohort = _cohort(session)
    if cohort is not None and client not in cohort:
        raise NotInCohort(f"client {quoted(client)} is not in this round's cohort", version=session.version)
    most = _most_each(session, has_token)
    if most is None:
        return
    if _distinct(session.federation()):
        own = int(client in session.participants)
    else:
        own = sum(participant.client == client for participant in session.participants.values())
    if own >= most:
        share = "" if most == 1 else f" {own} times, which is one site's share"
        raise AlreadyContributed(
            f"client {quoted(client)} has contributed to this round{share}; wait for the next version",
            version=session.version,
        )


def join(
    session: Session, request: Request[requests.Contribution], participant: Participant, names: list[str]
) -> Decision:
    federation = session.federation()
    block_size = request.fields.block_size
    damping = federation.damping(participant.staleness)
    slot = str(len(session.participants))
    outcome: dict[str, Any] = {"received": len(session.participants) + 1, "quorum": _quorum(session)}
    if federation.privacy:
        # These describe the client's data, and would leave with no noise.
        unused = {
            "buffers": any(session.tensors[name].buffer for name in names),
            "metrics": participant.metrics,
            "weight": participant.weight != 1,
        }
        outcome["ignored"] = [field for field, given in unused.items() if given]
        participant = replace(participant, weight=1.0, metrics={})
        names = [name for name in names if not session.tensors[name].buffer]
        damping *= _clipping(session, request, federation.privacy, names)
    session = _with_names(session, names)
    participant = replace(participant, left_out=sorted(set(session.round_names).difference(names)))
    before = session.round if session.participants else replace(session.round, opened=request.now)
    # Weights are counted in a power of two near the largest, which rounds nothing and cannot overflow.
    unit = max(before.unit, math.ldexp(0.5, math.frexp(participant.weight)[1]))
    weight = participant.weight / unit
    shrink = before.unit / unit
    key = participant.client if _distinct(federation) else slot
    after = replace(
        session,
        round=replace(before, unit=unit, weight=before.weight * shrink + weight),
        participants=session.participants | {key: participant},
    )
    held = KeepContribution(slot, damping, block_size)
    summed = Accumulate(weight, damping, shrink, block_size)
    decision = Decision(after, [held if federation.robust else summed], outcome=outcome)
    if not session.participants or is_due(after, request.now):
        decision.deadline = next_look_at(after, request.now)
    return decision


def _with_names(session: Session, names: list[str]) -> Session:
    """The session with `names` among its round's. Those who are in already have left the new ones out."""
    known = set(session.round_names)
    new = [name for name in names if name not in known]
    if not new:
        return session
    earlier = {key: replace(p, left_out=p.left_out + new) for key, p in session.participants.items()}
    return replace(session, round_names=session.round_names + new, participants=earlier)


def _clipping(
    session: Session, request: Request[requests.Contribution], private: Privacy, names: list[str]
) -> float:
    # Which tensors a round moved would otherwise tell of whoever came first.
    if lacking := {name for name, info in session.tensors.items() if info.optimized}.difference(names):
        raise Invalid(
            f"this contribution lacks {quoted(min(lacking))}; under privacy each holds every optimized "
            "tensor, so the owner must list those that are not trained in `frozen`"
        )
    deltas = terms.of(session, request.arrays, request.inputs, request.fields.block_size, names)
    norm = math.hypot(*sorted(term.norm() for _, term in deltas))
    if not math.isfinite(norm):
        raise NotFinite("this contribution is too large to clip: the square of its norm overflows")
    return private.clip_norm / max(norm, private.clip_norm)


def steer(session: Session, request: Request[requests.Steer]) -> Decision:
    fields = request.fields
    federation = session.federation()
    if not federation.gathers:
        raise Conflict(f"a session in {federation.mode} mode has no rounds")
    checks.staleness(session, fields.base_version, 0)
    if fields.action == "abandon":
        return _abandon(session, request.now, "abandoned by hand")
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
    cohort = _cohort(session)
    if cohort is not None and (outside := {p.client for p in session.participants.values()} - set(cohort)):
        raise Conflict(
            f"client {quoted(min(outside))} has contributed, and the new cohort leaves it out; "
            "include it, or abandon the round first"
        )


def close(session: Session, request: Request[requests.Close]) -> Decision:
    if request.fields.failure is not None:
        # That the noised result overflowed is itself a release.
        if private := session.federation().privacy:
            session = replace(session, spent=privacy.spend(session.spent, private))
        return _abandon(session, request.now, request.fields.failure)
    decision = aggregate.of_round(session, request.arrays)
    decision.session = replace(_next(decision.session), cohort=None)
    decision.effects.append(Release())
    decision.note(round=session.round.number)
    return decision


def _abandon(session: Session, now: float, reason: str) -> Decision:
    """The model and its version stay, so the same clients may contribute again, and so does the cohort."""
    record = Abandoned(session.round.number, now, reason, _clients(session))
    history = {"abandoned": [msgspec.to_builtins(record)]} if session.tensors else None
    return Decision(replace(_next(session), abandoned=record), [Release()], history=history)


def _next(session: Session) -> Session:
    previous = _clients(session) or session.previous_clients
    return replace(
        session,
        round=Round(session.round.number + 1),
        participants={},
        round_names=[],
        previous_clients=previous,
    )


def _clients(session: Session) -> list[str]:
    return list(dict.fromkeys(participant.client for participant in session.participants.values()))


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
    if before.participants and (fixed := changed - _ADJUSTABLE):
        raise Conflict(f"the round has contributions; close or abandon it before changing {min(fixed)}")
    if len(after.replies) > after.kept_replies():
        return Decision(replace(after, replies={}), [Release()])
    new.check_cohort(after.cohort, "the round's cohort")
    _require_members(after)
    return Decision(after, deadline=next_look_at(after, now))


def describe(session: Session, site: str | None) -> dict[str, Any]:
    """The status's `round` and `privacy`. `site` is the client whose token asks, if one does."""
    federation = session.policy.settings.federation
    if federation is None or not federation.gathers:
        return {"round": None, "privacy": None}
    clients = _clients(session)
    cohort = _cohort(session)
    described = {
        "number": session.round.number,
        "received": len(session.participants),
        "quorum": _quorum(session),
        "min_clients": _min_clients(session),
        "once_each": _distinct(federation),
        "most_each": _most_each(session, has_token=site is not None),
        "opened": session.round.opened if clients else None,
        "deadline": _deadline(session),
        "clients": clients,
        "contributions": [
            {"client": p.client, "weight": p.weight, "staleness": p.staleness}
            for p in session.participants.values()
        ],
        "cohort": cohort,
        "missing": sorted(set(session.previous_clients if cohort is None else cohort) - set(clients)),
        "last_abandoned": msgspec.to_builtins(session.abandoned),
    }
    spent = privacy.describe(session.spent, federation.privacy) if federation.privacy else None
    return {"round": described, "privacy": spent}


def hide_others(status: dict[str, Any], site: str) -> None:
    """Takes every other client out of a status. The counts stay."""

    def own(clients: list[str] | None) -> list[str] | None:
        return None if clients is None else [client for client in clients if client == site]

    if federation := status["settings"]["federation"]:
        federation["cohort"] = own(federation["cohort"])
    if open_round := status["round"]:
        for field in ("clients", "cohort", "missing"):
            open_round[field] = own(open_round[field])
        open_round["contributions"] = [each for each in open_round["contributions"] if each["client"] == site]
        if abandoned := open_round["last_abandoned"]:
            abandoned["participants"] = own(abandoned["participants"])
