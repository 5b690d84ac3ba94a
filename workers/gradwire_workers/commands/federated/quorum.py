"""Who the open round is for, and how many it waits for."""

import math

from gradwire_workers.federation.clients import MOST_CLIENTS
from gradwire_workers.federation.settings import Federation
from gradwire_workers.session.state import Session


def counts_once(federation: Federation) -> bool:
    """Whether a client counts once. Privacy and the robust aggregators both bound one client's influence."""
    return federation.traits.synchronous or federation.robust or federation.privacy is not None


def is_secret(session: Session) -> bool:
    """Whether the open round was drawn in secret, so that nothing may depend on how many come."""
    return session.draw is not None and session.draw.expected is not None


def charged_rate(session: Session) -> float:
    """The sampling rate at which the open round costs privacy. Only a secret draw makes it less than 1."""
    if not is_secret(session):
        return 1.0
    assert session.draw
    return session.draw.rate


def cohort_of(session: Session) -> list[str] | None:
    if session.cohort is not None:
        return session.cohort
    if session.draw:
        return session.draw.cohort
    federation = session.federation()
    return [] if federation.sample else federation.cohort


def quorum_of(session: Session) -> int | None:
    federation = session.federation()
    cohort = cohort_of(session)
    if is_secret(session):
        return None
    if cohort and counts_once(federation):
        return min(len(cohort), federation.quorum or MOST_CLIENTS)
    return federation.quorum


def min_clients_of(session: Session) -> int:
    """How many distinct clients the deadline needs."""
    federation = session.federation()
    if is_secret(session):
        return 0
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
