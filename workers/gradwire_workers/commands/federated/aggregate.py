"""From contributions to an ordinary step. The log holds that step, so replay needs no aggregator or noise."""

from collections.abc import Collection, Mapping, Sequence

from msgspec.structs import replace

from gradwire.dtypes import is_float
from gradwire_workers.backends import Array, Backend
from gradwire_workers.commands import parameters, requests
from gradwire_workers.commands.decision import Decision
from gradwire_workers.commands.federated import budget, participation
from gradwire_workers.commands.federated.quorum import is_secret
from gradwire_workers.commands.step import plan
from gradwire_workers.federation import pieces, privacy, scores
from gradwire_workers.federation.aggregators import AggregationMethod
from gradwire_workers.federation.aggregators.base import Client
from gradwire_workers.federation.aggregators.median import Median
from gradwire_workers.federation.clients import MOST_NAMED
from gradwire_workers.federation.sums import Term
from gradwire_workers.runtime.plugins import blamed
from gradwire_workers.session.arrays import Arrays, Inputs, Layouts, state_name
from gradwire_workers.session.effects.step import Assign
from gradwire_workers.session.participants import Participant
from gradwire_workers.session.state import Session


def allocate(session: Session, backend: Backend, names: Collection[str], *, pulls: bool = False) -> Inputs:
    """Room for the gradient of each of `names`, or for its new value if it is a buffer."""
    layouts: Layouts = {"gradients": {}, "parameters": {}, "pulls": {}}
    for name in names:
        info = session.tensors[name]
        layouts["parameters" if info.buffer else "gradients"][name] = (info.master, info.shape)
        if pulls and info.buffer and is_float(info.dtype):
            layouts["pulls"][name] = (info.master, info.shape)
    return Inputs.allocate(backend, layouts)


def step(session: Session, derived: Inputs, participants: Sequence[Participant], now: float) -> Decision:
    """The step that applies `derived`, with its participants in the history and its privacy counted."""
    parameters.require_finite(session, derived, "parameters")
    metrics = scores.combined(participants, session.federation().robust)
    decision = plan(session, derived, requests.Step.model_construct(metrics=metrics))
    decision.derived = derived
    if derived["parameters"]:
        decision.effects.insert(0, Assign("parameters"))
    decision.session = budget.charged(decision.session)
    participation.record(decision, participants, now)
    return decision


def of_round(session: Session, arrays: Arrays, now: float) -> Decision:
    """The step that the open round comes to. A tensor that a client left out counts as unchanged by it."""
    method = session.federation().method()
    if method is None:
        return of_sums(session, arrays, arrays["round"], now)
    derived = allocate(session, arrays.backend, session.round_names)
    with blamed(method):
        selected = _fill_robustly(session, arrays, method, derived)
    decision = step(session, derived, list(session.participants.values()), now)
    if selected is not None and len(selected) <= MOST_NAMED:
        decision.note(selected=selected)
    return decision


def of_sums(session: Session, arrays: Arrays, sums: Mapping[str, Array], now: float) -> Decision:
    """The step by the mean, from the weighted sums of the deltas and of the buffers' values."""
    private = session.federation().privacy
    names = session.round_names
    if private:  # The round may be empty, and gets its noise all the same.
        names = [name for name, info in session.tensors.items() if info.optimized]
    derived = allocate(session, arrays.backend, names)
    _fill_with_means(session, arrays, sums, derived)
    decision = step(session, derived, list(session.participants.values()), now)
    if private and private.adaptive_clip:
        used = budget.clip_norm_of(session, private)
        adapted = privacy.next_clip_norm(
            private.adaptive_clip,
            budget.noise_of(session),
            used,
            unclipped=session.round.unclipped,
            came=len(session.participants),
            clients=_divisor(session),
        )
        decision.session = replace(decision.session, adapted_clip_norm=adapted)
        decision.note(clip_norm=used)
    return decision


def _divisor(session: Session) -> float:
    """After a secret draw it is the expected number of clients, since the real one would show who came."""
    if not is_secret(session):
        return session.round.weight
    assert session.draw and session.draw.expected
    return len(session.cohort or ()) or session.draw.expected


def _fill_with_means(session: Session, arrays: Arrays, sums: Mapping[str, Array], derived: Inputs) -> None:
    backend = arrays.backend
    absent: dict[str, float] = {}  # For each tensor, the weight of those who left it out.
    for participant in session.participants.values():
        for name in participant.left_out:
            absent[name] = absent.get(name, 0.0) + participant.weight / session.round.unit
    for name, out in derived["gradients"].items():
        total = sums[name] if sums else backend.xp.zeros(out.size)
        pieces.fill(backend, out, _mean(session, backend, total), -1.0)
    for name, out in derived["parameters"].items():
        total = sums[name]
        stored = arrays["parameters"][name].reshape(-1)
        if not is_float(out.dtype):
            backend.download([backend.xp.maximum(total, stored) if name in absent else total], [out])
            continue
        if name in absent:
            total = total + Term(backend, stored)(slice(None), absent[name])
        pieces.fill(backend, out, _mean(session, backend, total))


def _mean(session: Session, backend: Backend, total: Array) -> pieces.Values:
    weight = _divisor(session)
    private = session.federation().privacy
    if not private:
        return lambda part: total[part] / weight
    # Every weight is 1, and so is the unit of the sums.
    multiplier = privacy.sum_multiplier(private.adaptive_clip, budget.noise_of(session), weight)
    sigma = multiplier * budget.clip_norm_of(session, private)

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
    described = [
        Client(c, weight, session.participants[c].metrics) for c, weight in zip(clients, weights, strict=True)
    ]
    factors = method.weigh(backend, deltas.values(), described)
    for name, out in derived["gradients"].items():
        values = method.combine(backend, [deltas[name][i] for i in counted], [factors[i] for i in counted])
        pieces.fill(backend, out, values, -1.0, len(counted))
    # A client with good weights may still have bad buffers, so those are judged over all the clients.
    for_buffers = method if selected is None else Median()
    for name, out in derived["parameters"].items():
        if is_float(out.dtype):
            values = for_buffers.combine_buffer(backend, held(name), weights)
            pieces.fill(backend, out, values, 1.0, len(clients))
        else:
            in_order = backend.xp.sort(backend.xp.stack(held(name)), axis=0)
            backend.download([in_order[len(clients) // 2]], [out])
    return None if selected is None else [clients[i] for i in selected]
