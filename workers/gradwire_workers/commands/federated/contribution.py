"""Deciding a federated contribution: who may send what, and when."""

from typing import Any

import numpy as np
from msgspec.structs import replace

from gradwire.dtypes import is_float
from gradwire.errors import Conflict, Invalid, NotFinite
from gradwire_workers.commands import checks, parameters, requests
from gradwire_workers.commands.decision import Decision, Request
from gradwire_workers.commands.federated import budget, divergence, identity, limits
from gradwire_workers.commands.federated.modes import mode_of
from gradwire_workers.commands.messages import Reply
from gradwire_workers.federation.aggregators.base import Client
from gradwire_workers.runtime.plugins import blamed
from gradwire_workers.runtime.schema import quoted
from gradwire_workers.session import terms
from gradwire_workers.session.arrays import Inputs
from gradwire_workers.session.effects.step import Assign
from gradwire_workers.session.participants import Participant
from gradwire_workers.session.state import Session

_LARGEST_INT8 = 128  # In magnitude.


def decide(session: Session, request: Request[requests.Contribution]) -> Decision:
    checks.require_same(session, request.fields.session_id)
    fields = request.fields
    inputs = request.inputs
    federation = session.federation()
    client = identity.required(request)
    if federation.secure:
        raise Conflict("this session is secure, and takes only masked updates; use the SDK's `rounds()`")
    budget.require_left(session)
    mode = mode_of(session)
    staleness = mode.staleness(session, fields.base_version)
    weight = limits.weight_of(session, request)
    participant = Participant(client, weight, staleness, fields.metrics, tag=fields.tag)
    kind = _kind(inputs)
    mode.admit(session, request, participant)
    if method := federation.method():
        with blamed(method):
            method.admit(Client(client, weight, fields.metrics))
    first = not session.tensors
    if first and kind == "parameters":
        if federation.privacy or request.command.client is not None:
            raise Conflict("the session has no parameters yet, and its owner must PUT them first")
        session = parameters.accept(session, request, add=False)
        # The model is now this client's own data, with no noise on it.
        session = budget.charged(session)
    norms = _check_tensors(session, inputs, fields.block_size)
    sent = [name for field in terms.FIELDS for name in inputs[field]]
    names = [name for name in sent if not session.tensors[name].frozen]
    if not names:
        raise Invalid(
            "this contribution holds only frozen tensors; the owner can change the `frozen` setting"
        )
    if not first and divergence.would_spread(session):
        divergence.refuse(session, request, client, names, norms)
    if cut_from := limits.excess_norm(session, request, names):
        participant = replace(participant, cut_from=cut_from)
    decision = mode.contribute(session, request, participant, names, first)
    if len(names) < len(sent):
        decision.outcome = decision.outcome | {"ignored": [*decision.outcome.get("ignored", ()), "frozen"]}
    if first:
        decision.effects.insert(0, Assign("parameters"))
        decision.history = {}
    return decision


def reply(session: Session, request: Request[requests.Contribution], fields: dict[str, Any]) -> Reply:
    if session.policy.settings.federation is None:  # A repeat, after federation was turned off.
        return Reply(200, fields)
    return mode_of(session).reply(session, request, fields)


def _kind(inputs: Inputs) -> str:
    kinds = [kind for kind in terms.KINDS if inputs[kind]]
    if len(kinds) != 1:
        found = " and ".join(kinds) or "none"
        raise Invalid(f"a contribution has one of parameters, deltas and gradients; this has {found}")
    return kinds[0]


def _check_tensors(session: Session, inputs: Inputs, block_size: int) -> dict[str, float]:
    """Requires each tensor to fit and to be finite. Returns a bound on the elements of each float one."""
    if unused := inputs["scales"].keys() - inputs["deltas"].keys() - inputs["gradients"].keys():
        raise Invalid(f"scales names {quoted(min(unused))}, which has no delta or gradient")
    if twice := inputs["buffers"].keys() & inputs["parameters"].keys():
        raise Invalid(f"{quoted(min(twice))} is in both parameters and buffers")
    given = [field for field in terms.FIELDS if inputs[field]]
    for field in given:
        for name in inputs[field]:
            _check_tensor(session, inputs, field, name, block_size)
    norms: dict[str, float] = {}
    for field in given:
        norms |= parameters.require_finite(session, inputs, field)
    if inputs["scales"]:
        for name, norm in parameters.require_finite(session, inputs, "scales").items():
            norms[name] = _LARGEST_INT8 * norm
    return norms


def _check_tensor(session: Session, inputs: Inputs, field: str, name: str, block_size: int) -> None:
    info = session.info(field, name)
    where = f"{field} {quoted(name)}"
    if field == "buffers" and not info.buffer:
        raise Invalid(f"{where}: that tensor is optimized, and is no buffer")
    if field in ("deltas", "gradients") and info.buffer:
        raise Invalid(f"{where}: that tensor is a buffer; send its value in `buffers`")
    checks.fit_shape(inputs, field, name, info.shape)
    tensor = inputs[field][name]
    if field in ("parameters", "buffers"):
        checks.require_fit(field, name, tensor, info)
    elif name in inputs["scales"]:
        checks.require_range(field, name, tensor, np.dtype(np.int8))
        checks.fit_shape(inputs, "scales", name, (-(-tensor.size // block_size),))
        with np.errstate(over="ignore"):
            reach = inputs["scales"][name].astype(float) * _LARGEST_INT8
        if (np.isfinite(inputs["scales"][name]) & (abs(reach) > np.finfo(info.master).max)).any():
            raise NotFinite(f"scales {quoted(name)} would make values too large for {info.master}")
    elif not is_float(tensor.dtype):
        raise Invalid(f"{where} has dtype {tensor.dtype}; use a float dtype, or int8 with `scales`")
