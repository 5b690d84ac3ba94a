"""Who the open round waits for, and when it is due to close."""

import math

from gradwire_workers.federation.clients import MOST_CLIENTS
from gradwire_workers.federation.settings import Federation
from gradwire_workers.session.state import Session


def counts_once(federation: Federation) -> bool:
    """Whether a client counts once. Privacy and the robust aggregators both bound one client's influence."""
    return federation.traits.synchronous or federation.robust or federation.privacy is not None


def cohort_of(session: Session) -> list[str] | None:
    return session.federation().cohort if session.cohort is None else session.cohort


def quorum_of(session: Session) -> int | None:
    federation = session.federation()
    cohort = cohort_of(session)
    if cohort and counts_once(federation):
        return min(len(cohort), federation.quorum or MOST_CLIENTS)
    return federation.quorum


def min_clients_of(session: Session) -> int:
    """How many distinct clients the deadline needs."""
    federation = session.federation()
    needed = federation.min_clients
    if needed is None:
        quorum = quorum_of(session) or MOST_CLIENTS
        # A round of one would publish that client's update, and a minority could choose a median.
        safe = max(3, quorum // 2 + 1) if federation.robust else 2
        needed = min(safe, quorum, len(cohort_of(session) or ()) or MOST_CLIENTS)
    return max(needed, federation.least_clients)


def most_each(session: Session, has_token: bool) -> int | None:
    """How many contributions one client may have in the round, if there is a limit."""
    federation = session.federation()
    cohort = cohort_of(session)
    if counts_once(federation):
        return 1
    if not has_token or federation.quorum is None or (cohort and len(cohort) == 1):
        return None
    # A site that filled all but one place could subtract its own updates, and see the other site's.
    return math.ceil(federation.quorum / 2)


def deadline_of(session: Session) -> float | None:
    deadline_s = session.federation().deadline_s
    return session.round.opened + deadline_s if deadline_s and session.participants else None


def clients_of(session: Session) -> list[str]:
    return list(dict.fromkeys(participant.client for participant in session.participants.values()))


def is_due(session: Session, now: float) -> bool:
    """Whether a round that has contributions must close."""
    received = len(session.participants)
    deadline = deadline_of(session)
    if session.round.closing or received >= (quorum_of(session) or MOST_CLIENTS):
        return True
    if deadline is None or now < deadline:
        return False
    return len({p.client for p in session.participants.values()}) >= min_clients_of(session)


def next_look_at(session: Session, now: float) -> float | None:
    """When the fleet must look at the session, even if no request comes.

    A round that is due closes at once. It still gets a time, in case the worker crashes first.
    """
    if not session.participants:
        return None
    return now if is_due(session, now) else deadline_of(session)
