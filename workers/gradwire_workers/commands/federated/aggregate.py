"""From contributions to an ordinary step. The log holds that step, so replay needs no aggregator or noise."""

import math
import statistics
from collections.abc import Collection, Sequence

from msgspec.structs import replace

from gradwire.dtypes import is_float
from gradwire_workers.backends import Array, Backend
from gradwire_workers.commands import parameters, requests
from gradwire_workers.commands.decision import Decision
from gradwire_workers.commands.step import plan
from gradwire_workers.federation import pieces, privacy
from gradwire_workers.federation.aggregators import AggregationMethod
from gradwire_workers.federation.aggregators.median import Median
from gradwire_workers.federation.sums import Term, shares
from gradwire_workers.session.arrays import Arrays, Inputs, Layouts, state_name
from gradwire_workers.session.effects.step import Assign
from gradwire_workers.session.state import Participant, Session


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
    metrics = _metrics(participants, session.federation().robust)
    decision = plan(session, derived, requests.Step.model_construct(metrics=metrics))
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
    if left_out := _left_out(participants):
        decision.note(left_out=left_out)
    return decision


def _left_out(participants: Sequence[Participant]) -> dict[str, list[str]]:
    by_client: dict[str, set[str]] = {}
    for participant in participants:
        by_client.setdefault(participant.client, set()).update(participant.left_out)
    return {client: sorted(names) for client, names in by_client.items() if names}


def of_round(session: Session, arrays: Arrays) -> Decision:
    """The step that the open round comes to. A tensor that a client left out counts as unchanged by it."""
    derived = allocate(session, arrays.backend, session.round_names)
    selected = None
    if method := session.federation().method():
        selected = _fill_robustly(session, arrays, method, derived)
    else:
        _fill_with_means(session, arrays, derived)
    decision = step(session, derived, list(session.participants.values()))
    if selected is not None:
        decision.note(selected=selected)
    return decision


def _fill_with_means(session: Session, arrays: Arrays, derived: Inputs) -> None:
    backend = arrays.backend
    absent: dict[str, float] = {}  # For each tensor, the weight of those who left it out.
    for participant in session.participants.values():
        for name in participant.left_out:
            absent[name] = absent.get(name, 0.0) + participant.weight / session.round.unit
    for name, out in derived["gradients"].items():
        pieces.fill(backend, out, _mean(session, backend, arrays["round"][name]), -1.0)
    for name, out in derived["parameters"].items():
        total = arrays["round"][name]
        stored = arrays["parameters"][name].reshape(-1)
        if not is_float(out.dtype):
            backend.download([backend.xp.maximum(total, stored) if name in absent else total], [out])
            continue
        if name in absent:
            total = total + Term(backend, stored)(slice(None), absent[name])
        pieces.fill(backend, out, _mean(session, backend, total))


def _mean(session: Session, backend: Backend, total: Array) -> pieces.Values:
    weight = session.round.weight
    private = session.federation().privacy
    if not private:
        return lambda part: total[part] / weight
    # The sums are in units of `round.unit`, and every weight is 1.
    sigma = private.noise_multiplier * private.clip_norm / session.round.unit

    def noised(part: slice) -> Array:
        (noise,) = backend.upload([privacy.normal(part.stop - part.start) * sigma], [total.dtype])
        return (total[part] + noise) / weight

    return noised


def _fill_robustly(
    session: Session, arrays: Arrays, method: AggregationMethod, derived: Inputs
) -> list[str] | None:
    """Returns the clients that the method selected, if it selects. Buffers have no say in that choice."""
    backend = arrays.backend
    clients = sorted(session.participants)  # By name, so that the order of arrival breaks no tie.
    slots = {client: str(slot) for slot, client in enumerate(session.participants)}

    def held(name: str) -> list[Array]:
        unchanged = arrays["parameters"][name].reshape(-1)
        if not session.tensors[name].buffer:
            unchanged = backend.xp.broadcast_to(backend.xp.zeros(1, unchanged.dtype), unchanged.shape)
        return [arrays["held"].get(state_name(slots[client], name), unchanged) for client in clients]

    deltas = {name: held(name) for name in derived["gradients"]}
    selected = method.select(backend, deltas.values(), len(clients))
    counted = range(len(clients)) if selected is None else selected
    weights = [session.participants[client].weight for client in clients]
    for name, out in derived["gradients"].items():
        values = method.combine(backend, [deltas[name][i] for i in counted], [weights[i] for i in counted])
        pieces.fill(backend, out, values, -1.0, len(counted))
    # A client with good weights may still have bad buffers, so those are judged over all the clients.
    for_buffers = method if selected is None else Median()
    for name, out in derived["parameters"].items():
        if is_float(out.dtype):
            pieces.fill(backend, out, for_buffers.combine(backend, held(name), weights), 1.0, len(clients))
        else:
            in_order = backend.xp.sort(backend.xp.stack(held(name)), axis=0)
            backend.download([in_order[len(clients) // 2]], [out])
    return None if selected is None else [clients[i] for i in selected]


def _metrics(participants: Sequence[Participant], robustly: bool) -> dict[str, float | None]:
    """Each metric's weighted mean, or its median, over those who reported a finite value."""
    values: dict[str, list[float]] = {}
    weights: dict[str, list[float]] = {}
    combined: dict[str, float | None] = {}
    for participant in participants:
        for name, value in participant.metrics.items():
            combined[name] = None
            if value is not None:
                values.setdefault(name, []).append(value)
                weights.setdefault(name, []).append(participant.weight)
    for name, reported in values.items():
        if robustly:
            middle = [statistics.median_low(reported), statistics.median_high(reported)]
            combined[name] = _weighted_mean(middle, [1.0, 1.0])
        else:
            combined[name] = _weighted_mean(reported, weights[name])
    return combined


def _weighted_mean(values: list[float], weights: list[float]) -> float:
    # Halved and bounded, since rounding can carry a mean of the largest floats past them.
    half = math.fsum(share * value / 2 for share, value in zip(shares(weights), values, strict=True))
    return min(max(2 * half, min(values)), max(values))
