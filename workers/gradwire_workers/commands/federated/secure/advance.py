"""Ending a phase of a secure round: with the next phase, with the round's step, or by abandoning it."""

from msgspec.structs import replace

from gradwire_workers.commands import requests
from gradwire_workers.commands.decision import Decision, Request
from gradwire_workers.commands.federated import aggregate, clock, rounds
from gradwire_workers.commands.federated.secure import phases, unmasking
from gradwire_workers.runtime.schema import quoted
from gradwire_workers.session.secure import Phase, Progress, Trouble
from gradwire_workers.session.state import Session

_NEXT: dict[Phase, Phase] = {"keys": "shares", "shares": "update", "update": "unmask"}
_ROUNDS_OUT = 10


def decide(session: Session, request: Request[requests.Close]) -> Decision:
    now = request.now
    phase = session.secure_progress.phase
    threshold = session.secure_progress.threshold
    if request.fields.failure is not None:
        given_up = rounds.give_up(session, now, request.fields.failure)
        return _with_trouble(session, given_up, [])
    if clock.is_short_draw(session):
        return rounds.abandon(session, now, rounds.SHORT_DRAW)
    if phase == "keys":
        members = phases.members(session)
        session = replace(session, secure_keys={member: session.secure_keys[member] for member in members})
        threshold = phases.threshold_for(session, len(members))
    if len(phases.answered(session)) < threshold:
        absent = sorted(set(phases.asked(session)).difference(phases.answered(session)))
        # Those who might still have answered did nothing wrong, if others had left already.
        suspects = [client for client in absent if client in session.secure_left] or absent
        return _fail(session, now, f"fewer than {threshold} sites stayed through the {phase} phase", suspects)
    if phase == "unmask":
        return _finish(session, request)
    after = replace(session, secure_progress=Progress(_NEXT[phase], now, threshold))
    return Decision(after, deadline=clock.next_look_at(after, now))


def _finish(session: Session, request: Request[requests.Close]) -> Decision:
    if short := phases.short_of_shares(session):
        return _fail(session, request.now, "too few sites could open a dealer's shares", short)
    try:
        sums, weight = unmasking.sums_of(session, request.arrays)
    except unmasking.Spoiled as spoiled:
        return _fail(session, request.now, spoiled.reason, spoiled.suspects)
    session = replace(
        session,
        round=replace(session.round, unit=1.0, weight=weight),
        round_names=list(sums),
        secure_trouble=replace(session.secure_trouble, failures=0, tried=[]),
    )
    return rounds.closed(aggregate.of_sums(session, request.arrays, sums, request.now))


def _fail(session: Session, now: float, reason: str, suspects: list[str]) -> Decision:
    named = f": {', '.join(map(quoted, suspects))}" if suspects else ""
    return _with_trouble(session, rounds.abandon(session, now, reason + named), suspects)


def _with_trouble(session: Session, abandoned: Decision, suspects: list[str]) -> Decision:
    """From the second failure in a row, one site sits out: a suspect, or else each member in turn.

    A site that spoils the sum cannot always be told from the others, but it is reached within one pass.
    """
    trouble = session.secure_trouble
    if trouble.failures == 0:
        trouble = replace(trouble, failures=1)
    else:
        candidates = [*suspects, *sorted(session.secure_keys)]
        untried = [client for client in candidates if client not in trouble.tried]
        chosen = (untried or candidates)[0]
        tried = [*trouble.tried, chosen] if untried else [chosen]
        trouble = Trouble(trouble.failures + 1, tried, chosen, session.round.number + 1 + _ROUNDS_OUT)
    abandoned.session = replace(abandoned.session, secure_trouble=trouble)
    return abandoned
