"""From contributions to an ordinary step. The log holds that step, so replay needs no aggregator or noise."""

import math
from collections.abc import Collection, Sequence

from msgspec.structs import replace

from gradwire.dtypes import is_float
from gradwire_workers.backends import Array, Backend
from gradwire_workers.federation import pieces, privacy, robust
from gradwire_workers.federation.settings import Aggregator
from gradwire_workers.federation.sums import shares
from gradwire_workers.session import parameters, requests
from gradwire_workers.session.arrays import Arrays, Inputs, Layouts, state_name
from gradwire_workers.session.decision import Decision
from gradwire_workers.session.effects import Assign
from gradwire_workers.session.state import Participant, Session
from gradwire_workers.session.step import plan


def allocate(session: Session, backend: Backend, names: Collection[str], *, pulls: bool = False) -> Inputs:
    """Room for the gradient of each of `names`, or for its new value if it is a buffer."""
    layouts: Layouts = {"gradients": {}, "parameters": {}, "pulls": {}}
    for name in names:
        info = session.tensors[name]
        layouts["parameters" if info.buffer else "gradients"][name] = (info.master, info.shape)
        if pulls and info.buffer and is_float(info.dtype):
            layouts["pulls"][name] = (info.master, info.shape)
    return Inputs.allocate(backend, layouts)


def step(session: Session, derived: Inputs, participants: Sequence[Participant]) -> Decision:
    """The step that applies `derived`, with its participants in the history and its privacy counted."""
    parameters.require_finite(session, derived, "parameters")
    decision = plan(session, derived, requests.Step.model_construct(metrics=_metrics(participants)))
    decision.derived = derived
    if derived["parameters"]:
        decision.effects.insert(0, Assign("parameters"))
    private = session.federation().privacy
    decision.session = replace(decision.session, spent=privacy.spend(session.spent, private))
    decision.note(
        participants=[p.client for p in participants], staleness=[p.staleness for p in participants]
    )
    if not private:
        decision.note(weights=[p.weight for p in participants])
    return decision


def of_round(session: Session, arrays: Arrays) -> Decision:
    """The step that the open round comes to."""
    federation, backend = session.federation(), arrays.backend
    participants = list(session.participants.values())
    derived = allocate(session, backend, session.round_names)
    floats = [name for name in session.round_names if is_float(session.tensors[name].dtype)]
    chosen = participants
    if federation.robust and federation.aggregator:
        chosen, values = _robust(session, arrays, federation.aggregator, floats)
    else:
        values = {name: _mean(session, backend, arrays["round"][name]) for name in floats}
    width = len(chosen) if federation.robust else 1
    for name in session.round_names:
        if name not in values:
            backend.download([arrays["round"][name]], [derived["parameters"][name]])
        elif session.tensors[name].buffer:
            pieces.fill(backend, derived["parameters"][name], values[name], 1.0, width)
        else:
            pieces.fill(backend, derived["gradients"][name], values[name], -1.0, width)
    decision = step(session, derived, participants)
    if federation.aggregator and federation.aggregator.attackers is not None:
        decision.note(selected=[p.client for p in chosen])
    return decision


def _mean(session: Session, backend: Backend, total: Array) -> pieces.Values:
    weight, private = session.round.weight, session.federation().privacy
    if not private:
        return lambda part: total[part] / weight
    # The sums are in units of `round.unit`, and every weight is 1.
    sigma = private.noise_multiplier * private.clip_norm / session.round.unit

    def noised(part: slice) -> Array:
        (noise,) = backend.upload([privacy.normal(part.stop - part.start) * sigma], [total.dtype])
        return (total[part] + noise) / weight

    return noised


def _robust(
    session: Session, arrays: Arrays, aggregator: Aggregator, names: list[str]
) -> tuple[list[Participant], dict[str, pieces.Values]]:
    # In order of name, so that the order of arrival breaks no tie.
    clients, backend = sorted(session.participants), arrays.backend
    slots = {client: str(slot) for slot, client in enumerate(session.participants)}
    held = {name: [arrays["held"][state_name(slots[c], name)] for c in clients] for name in names}
    selected = robust.select(backend, aggregator, held.values(), len(clients))
    chosen = [session.participants[clients[i]] for i in selected]
    weights = [participant.weight for participant in chosen]
    return chosen, {
        name: robust.combine(backend, aggregator, [held[name][i] for i in selected], weights)
        for name in names
    }


def _metrics(participants: Sequence[Participant]) -> dict[str, float]:
    """The weighted mean of each metric, over those who reported it."""
    reports: dict[str, list[tuple[float, float]]] = {}
    for participant in participants:
        for name, value in participant.metrics.items():
            reports.setdefault(name, []).append((participant.weight, value))
    means = {}
    for name, pairs in reports.items():
        weights, values = map(list, zip(*pairs, strict=True))
        # Halved and bounded, since rounding can carry a mean of the largest floats past them.
        half = math.fsum(share * value / 2 for share, value in zip(shares(weights), values, strict=True))
        means[name] = min(max(2 * half, min(values)), max(values))
    return means
