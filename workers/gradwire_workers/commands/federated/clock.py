"""When the open round, or its present phase, is due to end."""

from gradwire_workers.commands.federated.quorum import is_secret, min_clients_of, quorum_of
from gradwire_workers.commands.federated.secure import phases
from gradwire_workers.federation.clients import MOST_CLIENTS
from gradwire_workers.session.state import Session


def deadline_of(session: Session) -> float | None:
    if not session.is_round_open:
        return None
    if session.secure_keys:
        return phases.deadline_of(session)
    deadline_s = session.federation().deadline_s
    return session.round.opened + deadline_s if deadline_s else None


def is_short_draw(session: Session) -> bool:
    """Whether too few of those drawn have come. The rest may be away, so a late round is drawn again."""
    if session.draw is None or session.cohort is not None or session.round.closing:
        return False
    return len(session.secure_keys or session.participants) < min_clients_of(session)


def is_due(session: Session, now: float) -> bool:
    if not session.is_round_open:
        return False
    deadline = deadline_of(session)
    is_late = deadline is not None and now >= deadline
    if is_late and is_short_draw(session):
        return True
    if session.secure_keys:
        return phases.is_over(session, is_late)
    if is_secret(session):
        return is_late
    if session.round.closing or len(session.participants) >= (quorum_of(session) or MOST_CLIENTS):
        return True
    return is_late and session.participants.client_count() >= min_clients_of(session)


def next_look_at(session: Session, now: float) -> float | None:
    """When the fleet must look at the session, even if no request comes.

    A round that is due closes at once. It still gets a time, in case the worker crashes first.
    """
    return now if is_due(session, now) else deadline_of(session)
