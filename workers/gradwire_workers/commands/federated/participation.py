"""What is kept of who made a version: its record in the history, and each site's metrics and tag."""

from collections.abc import Sequence
from itertools import islice

from msgspec.structs import replace

from gradwire_workers.commands.decision import Decision
from gradwire_workers.federation.clients import MOST_CLIENTS, MOST_NAMED
from gradwire_workers.federation.scores import Score, Scores
from gradwire_workers.session.participants import Participant
from gradwire_workers.session.state import Session


def record(decision: Decision, participants: Sequence[Participant], now: float) -> None:
    session = decision.session
    federation = session.federation()
    has_weights = not (federation.privacy or federation.secure)
    is_named = len(participants) <= MOST_NAMED
    decision.session = _with_tags(session, participants)
    decision.note(participant_count=len(participants))
    if is_named:
        decision.note(participants=[p.client for p in participants])
        decision.note(staleness=[p.staleness for p in participants])
    if is_named and has_weights:
        decision.note(weights=[p.weight for p in participants])
    if left_out := _left_out(participants):
        decision.note(left_out=dict(islice(left_out.items(), MOST_NAMED)))
    if cut := sorted((p for p in participants if p.cut_from), key=lambda p: -(p.cut_from or 0)):
        decision.note(cut=[p.client for p in cut[:MOST_NAMED]])
    if not is_named or any(p.metrics for p in participants):
        sites = [
            Score(p.client, p.weight if has_weights else None, p.metrics, p.staleness) for p in participants
        ]
        decision.scores = Scores(session.version, "training", now, sites)


def _left_out(participants: Sequence[Participant]) -> dict[str, list[str]]:
    by_client: dict[str, set[str]] = {}
    for participant in participants:
        if participant.left_out:
            by_client.setdefault(participant.client, set()).update(participant.left_out)
    return {client: sorted(names) for client, names in by_client.items()}


def _with_tags(session: Session, participants: Sequence[Participant]) -> Session:
    tags = {p.client: p.tag for p in participants if p.tag}
    if not tags:
        return session
    known = session.applied_tags | tags
    surplus = max(0, len(known) - MOST_CLIENTS)
    return replace(session, applied_tags=dict(islice(known.items(), surplus, None)) if surplus else known)
