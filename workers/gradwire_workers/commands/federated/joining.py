"""Taking a contribution into the open round."""

import math
from typing import Any

from msgspec.structs import replace

from gradwire.errors import AlreadyContributed, Invalid, NotInCohort
from gradwire_workers.commands import requests
from gradwire_workers.commands.decision import Decision, Request
from gradwire_workers.commands.federated import budget, limits
from gradwire_workers.commands.federated.clock import is_due, next_look_at
from gradwire_workers.commands.federated.quorum import cohort_of, counts_once, is_secret, most_each, quorum_of
from gradwire_workers.federation.clients import is_among
from gradwire_workers.runtime.schema import quoted
from gradwire_workers.session.effects.federated import Accumulate, KeepContribution
from gradwire_workers.session.participants import Participant, Participants
from gradwire_workers.session.state import Session


def admit(session: Session, client: str, has_token: bool) -> None:
    cohort = cohort_of(session)
    if cohort is not None and not is_among(client, cohort):
        raise NotInCohort(f"client {quoted(client)} is not in this round's cohort", version=session.version)
    most = most_each(session, has_token)
    own = len(session.participants.of_client(client)) if most else 0
    if most and own >= most:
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
    damping = limits.factor_of(session, participant)
    slot = str(len(session.participants))
    received = None if is_secret(session) else len(session.participants) + 1
    outcome: dict[str, Any] = {"received": received, "quorum": quorum_of(session)}
    before = session.round if session.is_round_open else replace(session.round, opened=request.now)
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
        _require_whole(session, names)
        norm = limits.norm_of(session, request, names)
        clip_norm = budget.clip_norm_of(session, federation.privacy)
        damping *= clip_norm / max(norm, clip_norm)
        # ε compares with a delta of zero, so that counts as an absent client does: as neither.
        before = replace(before, unclipped=before.unclipped + (norm <= clip_norm if norm else 0.5))
    session = _with_names(session, names)
    participant = replace(participant, left_out=sorted(set(session.round_names).difference(names)))
    # Weights are counted in a power of two near the largest, which rounds nothing and cannot overflow.
    unit = max(before.unit, math.ldexp(0.5, math.frexp(participant.weight)[1]))
    weight = participant.weight / unit
    shrink = before.unit / unit
    key = participant.client if counts_once(federation) else slot
    after = replace(
        session,
        round=replace(before, unit=unit, weight=before.weight * shrink + weight),
        participants=session.participants | {key: participant},
    )
    decision = Decision(after, outcome=outcome)
    if federation.robust:
        decision.effects.append(KeepContribution(slot, damping, block_size))
    else:
        decision.effects.append(Accumulate(weight, damping, shrink, block_size))
    if not session.is_round_open or is_due(after, request.now):
        decision.deadline = next_look_at(after, request.now)
    return decision


def _with_names(session: Session, names: list[str]) -> Session:
    """The session with `names` among its round's. Those who are in already have left the new ones out."""
    known = set(session.round_names)
    new = [name for name in names if name not in known]
    if not new:
        return session
    earlier = {key: replace(p, left_out=p.left_out + new) for key, p in session.participants.items()}
    return replace(session, round_names=session.round_names + new, participants=Participants(earlier))


def _require_whole(session: Session, names: list[str]) -> None:
    # If a client could choose its tensors, that choice would show in the result with no noise on it.
    if lacking := {name for name, info in session.tensors.items() if info.optimized}.difference(names):
        raise Invalid(
            f"this contribution lacks {quoted(min(lacking))}; under privacy each holds every optimized "
            "tensor, so the owner must list those that are not trained in `frozen`"
        )
