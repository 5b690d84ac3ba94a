"""Who each phase of a secure round waits for, and when it is over."""

import math

from gradwire.secure.limits import MOST_MEMBERS, least_threshold
from gradwire_workers.commands.federated.quorum import min_clients_of, quorum_of
from gradwire_workers.federation.options import Secure
from gradwire_workers.session.state import Session

_TRAINING_S = 3600.0


def settings_of(session: Session) -> Secure:
    secure = session.federation().secure
    assert secure
    return secure


def deadline_of(session: Session) -> float:
    progress = session.secure_progress
    if progress.phase == "update":
        return progress.since + (session.federation().deadline_s or _TRAINING_S)
    return progress.since + settings_of(session).phase_s


def answered(session: Session) -> list[str]:
    """Those who have sent the present phase's message."""
    by_phase = {
        "keys": session.secure_keys.keys(),
        "shares": session.secure_shares.keys(),
        "update": session.participants.keys(),
        "unmask": session.secure_revealed.keys(),
    }
    return list(by_phase[session.secure_progress.phase])


def asked(session: Session) -> list[str]:
    """Those who may send it: all who sent the last phase's."""
    by_phase = {
        "keys": session.secure_keys.keys(),
        "shares": session.secure_keys.keys(),
        "update": session.secure_shares.keys(),
        "unmask": session.participants.keys(),
    }
    return sorted(by_phase[session.secure_progress.phase])


def awaited(session: Session) -> list[str]:
    return sorted(set(asked(session)).difference(answered(session), session.secure_left))


def excluded(session: Session) -> str | None:
    trouble = session.secure_trouble
    return trouble.excluded if session.round.number < trouble.until_round else None


def members(session: Session) -> list[str]:
    """Who would be in the round if its keys were fixed now. An excluded site is, only if it is needed."""
    others = [client for client in session.secure_keys if client != excluded(session)]
    return others if len(others) >= min_clients_of(session) else list(session.secure_keys)


def threshold_for(session: Session, count: int) -> int:
    given = settings_of(session).threshold or math.ceil(2 * count / 3)
    return max(given, least_threshold(count), min_clients_of(session))


def short_of_shares(session: Session) -> list[str]:
    """The dealers whose secret cannot be rebuilt yet."""
    revealed = session.secure_revealed.values()
    threshold = session.secure_progress.threshold
    return [
        dealer for dealer in session.secure_shares if sum(dealer in shares for shares in revealed) < threshold
    ]


def is_over(session: Session, is_late: bool) -> bool:
    progress = session.secure_progress
    if progress.phase == "keys":
        chosen = members(session)
        is_full = len(session.secure_keys) >= min(quorum_of(session) or MOST_MEMBERS, MOST_MEMBERS)
        # Until the deadline, another site may come to take an excluded one's place.
        is_settled = is_late or (is_full and excluded(session) not in chosen)
        return is_settled and len(chosen) >= min_clients_of(session)
    waiting = len(awaited(session))
    if is_late or not waiting or len(answered(session)) + waiting < progress.threshold:
        return True
    if progress.phase == "unmask":
        return len(session.secure_revealed) >= progress.threshold and not short_of_shares(session)
    return progress.phase == "update" and session.round.closing
