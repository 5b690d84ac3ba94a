"""Drawing each round's cohort, from the operating system's generator."""

import os
import random

import numpy as np
from msgspec.structs import replace

from gradwire_workers.commands import requests
from gradwire_workers.commands.decision import Decision, Request
from gradwire_workers.commands.federated import budget, clock
from gradwire_workers.commands.federated.quorum import charged_rate, is_secret
from gradwire_workers.federation.clients import is_among
from gradwire_workers.federation.settings import Federation
from gradwire_workers.session.state import Draw, Session

_SYSTEM = random.SystemRandom()


def draw(federation: Federation, population: list[str]) -> Draw:
    sample = federation.sample
    assert sample
    if sample.rate is None:
        return Draw(sorted(_SYSTEM.sample(population, sample.count or 0)))
    # 53 random bits for each client, compared so that the chance is never above the rate.
    numbers = np.frombuffer(os.urandom(8 * len(population)), np.uint64) >> 11
    drawn = [population[place] for place in np.flatnonzero(numbers < int(sample.rate * 2**53))]
    if federation.draws_in_secret:
        return Draw(sorted(drawn), sample.rate * len(population), sample.rate)
    if (lacking := federation.smallest_cohort - len(drawn)) > 0:  # The round could never close.
        drawn += _SYSTEM.sample(sorted(set(population).difference(drawn)), lacking)
    return Draw(sorted(drawn))


def followed(before: Session, after: Session) -> Session:
    """`after`, with the draw that its round and settings call for."""
    federation = after.policy.settings.federation
    if after.draw and _is_outdated(before, after):
        if is_secret(after):
            spent = budget.forfeited(before).spent
            after = replace(after.with_empty_round(after.round.number + 1), spent=spent)
        after = replace(after, draw=None)
    if federation and federation.sample and federation.cohort and after.draw is None:
        after = replace(after, draw=draw(federation, federation.cohort))
    if after.draw and after.cohort is not None and charged_rate(after) != 1:
        after = replace(after, draw=replace(after.draw, rate=1.0))  # Its cohort was not left to chance.
    return after


def _is_outdated(before: Session, after: Session) -> bool:
    """A secret draw stands while it can, so new settings hold from the next round."""
    if not before.settings or before.settings == after.settings:
        return False
    old = before.federation()
    new = after.policy.settings.federation
    if new is None or new.draws_in_secret != old.draws_in_secret:
        return True
    is_same = (old.sample, old.cohort, old.smallest_cohort) == (new.sample, new.cohort, new.smallest_cohort)
    return not (is_same or is_secret(after) or after.participants)


def count_to_draw(session: Session) -> int:
    """How many sites the round is still to draw from those with tokens, or 0."""
    federation = session.policy.settings.federation
    if federation is None or federation.sample is None or session.draw or session.cohort is not None:
        return 0
    return federation.sample.count or 0


def draw_from_tokens(session: Session, request: Request[requests.Population]) -> Decision:
    return Decision(replace(session, draw=draw(session.federation(), request.fields.clients)))


def awaits_first_request(session: Session) -> bool:
    """Whether the round was drawn in secret, and its clock has yet to start."""
    is_ready = bool(session.tensors) and session.cohort != [] and not session.is_budget_spent
    return is_secret(session) and is_ready and not session.is_round_open


def is_opened_by(session: Session, client: str) -> bool:
    """Anyone of the population starts the clock, drawn or not, so that its start tells nothing."""
    if not awaits_first_request(session):
        return False
    return is_among(client, session.federation().cohort or []) or is_among(client, session.cohort or [])


def start_clock(session: Session, request: Request[requests.NoFields]) -> Decision:
    after = replace(session, round=replace(session.round, opened=request.now))
    return Decision(after, deadline=clock.deadline_of(after))
