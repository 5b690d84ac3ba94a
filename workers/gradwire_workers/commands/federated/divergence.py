"""Refuses a contribution that is finite, but so large that it alone would make every round overflow."""

import math

from gradwire.dtypes import LARGEST, is_float
from gradwire.errors import NotFinite
from gradwire_workers.backends import Array
from gradwire_workers.commands import requests
from gradwire_workers.commands.decision import Request
from gradwire_workers.commands.federated import quorum
from gradwire_workers.federation.sums import Term
from gradwire_workers.runtime.schema import quoted
from gradwire_workers.session import terms
from gradwire_workers.session.state import Session, TensorInfo

# By the master's item size. Rules square a delta and add up the squares, and these leave room for that.
_LARGEST_DELTA = {4: 1e15, 8: 1e150}
_ROOM_FOR_MOMENTUM = 16


def would_spread(session: Session) -> bool:
    """False if clipping, or the other clients, keep one client's huge values out of the result."""
    federation = session.federation()
    method = federation.method()
    if method is None:
        return federation.privacy is None
    fewest = quorum.min_clients_of(session) if federation.deadline_s else quorum.quorum_of(session)
    return not method.outvotes_one(fewest or 1)


def refuse(
    session: Session,
    request: Request[requests.Contribution],
    client: str,
    names: list[str],
    norms: dict[str, float],
) -> None:
    """`norms` are those of the tensors as they came. They clear nearly all of them without another pass."""
    limits = {}
    for name in names:
        info = session.tensors[name]
        if is_float(info.dtype) and norms[name] > _limit(session, info):
            limits[name] = _limit(session, info)
    if not limits:
        return
    for name, term in terms.of(session, request.arrays, request.inputs, request.fields.block_size, limits):
        if session.tensors[name].buffer:
            term = _change_of_buffer(term, request.arrays["parameters"][name].reshape(-1))
        change = term.largest()
        if change > limits[name]:
            raise NotFinite(
                f"client {quoted(client)} has diverged: it changes {quoted(name)} by {change:.3g}, and "
                f"more than {limits[name]:.3g} could overflow the model or its optimizer"
            )


def _change_of_buffer(term: Term, stored: Array) -> Term:
    """A client may leave an infinity as it is, or replace it. One that it makes is divergence."""
    where = term.backend.xp.where
    is_infinite = term.backend.xp.isinf(stored)
    return Term(
        term.backend,
        where(term.value == stored, 0, term.value),
        where(is_infinite | (term.value == stored), 0, stored),
    )


def _limit(session: Session, info: TensorInfo) -> float:
    if info.buffer:
        return _LARGEST_DELTA[info.master.itemsize]
    lr = session.policy.rules[info.group].lr
    within_dtype = LARGEST[info.dtype] / _ROOM_FOR_MOMENTUM / lr if lr else math.inf
    return min(_LARGEST_DELTA[info.master.itemsize], within_dtype)
