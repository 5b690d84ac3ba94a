from gradwire.dtypes import is_float
from gradwire_workers.commands.decision import Decision
from gradwire_workers.commands.federated import aggregate, limits
from gradwire_workers.commands.federated.modes.base import STALENESS_SETTINGS, Contribution, Mode
from gradwire_workers.federation import pieces
from gradwire_workers.federation.settings import ModeTraits
from gradwire_workers.federation.sums import Term
from gradwire_workers.session import terms
from gradwire_workers.session.participants import Participant
from gradwire_workers.session.state import Session

_ALONE = {"received": 1, "quorum": 1}


class FedAsync(Mode):
    """Each contribution moves the model at once, part of the way towards its client."""

    name = "async"
    traits = ModeTraits({**STALENESS_SETTINGS, "alpha": 0.6})

    def contribute(
        self, session: Session, request: Contribution, participant: Participant, names: list[str], first: bool
    ) -> Decision:
        if first:
            return Decision(session, outcome=_ALONE)
        return move_towards(session, request, participant, names)


def move_towards(
    session: Session,
    request: Contribution,
    participant: Participant,
    names: list[str],
    *,
    pulls: bool = False,
) -> Decision:
    """The step towards one client. With `pulls`, it also records how far each float buffer moves."""
    federation = session.federation()
    backend = request.arrays.backend
    rate = (federation.alpha or 1.0) * federation.damping(participant.staleness)
    limited_rate = (federation.alpha or 1.0) * limits.factor_of(session, participant)
    derived = aggregate.allocate(session, backend, names, pulls=pulls)
    for name, term in terms.of(session, request.arrays, request.inputs, request.fields.block_size, names):
        info = session.tensors[name]
        stored = request.arrays["parameters"][name].reshape(-1)
        if not info.buffer:
            pieces.fill(backend, derived["gradients"][name], term, -limited_rate)
        elif is_float(info.dtype):
            # No share of the way leads out of an infinity, so there the client's value stands, with no pull.
            is_infinite = backend.xp.isinf(stored)
            start = Term(backend, backend.xp.where(is_infinite, term.value, stored))
            moved = term if rate == 1 else _between(start, term, rate)
            pieces.fill(backend, derived["parameters"][name], moved)
            if pulls:
                ends = (backend.xp.where(is_infinite, 0, end) for end in (term.value, stored))
                pieces.fill(backend, derived["pulls"][name], Term(backend, *ends), -rate)
        else:
            backend.download([backend.xp.maximum(stored, term.value)], [derived["parameters"][name]])
    decision = aggregate.step(session, derived, [participant], request.now)
    decision.outcome = _ALONE
    return decision


def _between(start: Term, end: Term, rate: float) -> pieces.Values:
    # It is a sum of two positive shares, so that a variance cannot round to below zero.
    return lambda part: start(part, 1 - rate) + end(part, rate)
