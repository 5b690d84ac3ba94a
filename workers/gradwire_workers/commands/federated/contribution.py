"""Deciding a federated contribution: who may send what, and when."""

from contextlib import suppress
from typing import Any

import numpy as np
from msgspec.structs import replace

from gradwire import codec
from gradwire.dtypes import Tensor, is_float
from gradwire.errors import Conflict, Forbidden, Invalid, NotFinite
from gradwire_workers.commands import checks, parameters, requests
from gradwire_workers.commands.decision import Decision, Request
from gradwire_workers.commands.federated import divergence
from gradwire_workers.commands.federated.modes import mode_of
from gradwire_workers.commands.messages import Command, Reply
from gradwire_workers.federation import privacy
from gradwire_workers.runtime.schema import quoted
from gradwire_workers.session import terms
from gradwire_workers.session.arrays import Inputs
from gradwire_workers.session.effects.step import Assign
from gradwire_workers.session.state import Participant, Session


def decide(session: Session, request: Request[requests.Contribution]) -> Decision:
    checks.require_same(session, request.fields.session_id)
    fields = request.fields
    inputs = request.inputs
    federation = session.federation()
    client = _client(request)
    mode = mode_of(session)
    staleness = mode.staleness(session, fields.base_version)
    participant = Participant(client, fields.weight, staleness, fields.metrics)
    kind = _kind(inputs)
    mode.admit(session, request, participant)
    first = not session.tensors
    if first and kind == "parameters":
        if federation.privacy or request.command.client is not None:
            raise Conflict("the session has no parameters yet, and its owner must PUT them first")
        session = parameters.accept(session, request, add=False)
        # The model is now this client's own data, with no noise on it.
        session = replace(session, spent=privacy.spend(session.spent, None))
    norms = _check_tensors(session, inputs, fields.block_size)
    sent = [name for field in terms.FIELDS for name in inputs[field]]
    names = [name for name in sent if not session.tensors[name].frozen]
    if not names:
        raise Invalid(
            "this contribution holds only frozen tensors; the owner can change the `frozen` setting"
        )
    if not first and divergence.would_spread(session):
        divergence.refuse(session, request, client, names, norms)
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


def scoped(command: Command, body: Tensor) -> Command:
    """The command with its idempotency key made the client's own: two clients may both choose "round-3"."""
    client = command.client
    if client is None and codec.header_size(body) <= command.limits.header_bytes:
        client = codec.decode(body)[0].get("client")
        with suppress(ValueError, Invalid):  # as `decide` will read it, since ["a"] is "a" too
            client = requests.Contribution.model_validate({"client": client}).client
    return replace(command, key=f"{str(client)[:210]}\n{command.key}")


def _client(request: Request[requests.Contribution]) -> str:
    named = request.fields.client
    proven = request.command.client
    if proven is not None and named not in (None, proven):
        raise Forbidden(f"this token contributes as {quoted(proven)}, not as {quoted(named)}")
    if client := proven or named:
        return client
    raise Invalid('client is required: any name that tells this client from the others, as in "client": "a"')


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
    for field in terms.FIELDS:
        for name in inputs[field]:
            _check_tensor(session, inputs, field, name, block_size)
    norms: dict[str, float] = {}
    for field in terms.FIELDS:
        norms |= parameters.require_finite(session, inputs, field)
    for name, norm in parameters.require_finite(session, inputs, "scales").items():
        norms[name] = 128 * norm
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
            reach = inputs["scales"][name].astype(float) * 128
        if (np.isfinite(inputs["scales"][name]) & (abs(reach) > np.finfo(info.master).max)).any():
            raise NotFinite(f"scales {quoted(name)} would make values too large for {info.master}")
    elif not is_float(tensor.dtype):
        raise Invalid(f"{where} has dtype {tensor.dtype}; use a float dtype, or int8 with `scales`")
