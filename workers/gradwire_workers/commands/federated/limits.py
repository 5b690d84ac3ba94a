"""Bounds on what one site can do to the model: its weight, and the length of its update."""

import math
from typing import Any

from gradwire.errors import NotFinite
from gradwire_workers.commands import requests
from gradwire_workers.commands.decision import Request
from gradwire_workers.session import terms
from gradwire_workers.session.participants import Participant
from gradwire_workers.session.state import Session


def weight_of(session: Session, request: Request[Any]) -> float:
    """The weight that counts: the token's if it has one, and at most `max_weight`."""
    weight: float = request.command.weight or request.fields.weight
    return min(weight, session.federation().max_weight or math.inf)


def norm_of(session: Session, request: Request[requests.Contribution], names: list[str]) -> float:
    """Of the contribution's delta, over its optimized tensors."""
    optimized = [name for name in names if session.tensors[name].optimized]
    deltas = terms.of(session, request.arrays, request.inputs, request.fields.block_size, optimized)
    norm = math.hypot(*sorted(term.norm() for _, term in deltas))
    if not math.isfinite(norm):
        raise NotFinite("this contribution is too large to clip: the square of its norm overflows")
    return norm


def excess_norm(session: Session, request: Request[requests.Contribution], names: list[str]) -> float | None:
    """The contribution's norm, if that is above `max_update_norm`."""
    most = session.federation().max_update_norm
    if most is None:
        return None
    norm = norm_of(session, request, names)
    return norm if norm > most else None


def factor_of(session: Session, participant: Participant) -> float:
    """What its delta is multiplied by, for being stale and for being too long."""
    federation = session.federation()
    damping = federation.damping(participant.staleness)
    if participant.cut_from and federation.max_update_norm:
        return damping * federation.max_update_norm / participant.cut_from
    return damping
