"""Declaring, setting and reading parameters."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from msgspec.structs import replace

from gradwire import spelling
from gradwire.dtypes import BY_NAME, CODES, LARGEST, OPAQUE, DType, Tensor, is_float
from gradwire.errors import Conflict, Invalid, NotFinite, TooLarge
from gradwire_workers.backends import Array
from gradwire_workers.commands import averaged, checks, requests
from gradwire_workers.commands.decision import Decision, Request
from gradwire_workers.commands.messages import Reply
from gradwire_workers.runtime.schema import quoted
from gradwire_workers.session.arrays import Inputs
from gradwire_workers.session.effects.step import Assign
from gradwire_workers.session.state import Session, TensorInfo


def declare(session: Session, request: Request[Any], dtypes: Mapping[str, DType]) -> Session:
    """The session with the named parameters of the request as new tensors."""
    policy = session.policy
    limits = request.command.limits
    given = request.inputs["parameters"]
    if len(session.tensors) + len(dtypes) > limits.tensors:
        raise TooLarge(f"a session holds at most {limits.tensors} tensors (--max-tensors)")
    tensors = dict(session.tensors)
    for name, dtype in dtypes.items():
        if len(name) > limits.name_length:
            raise TooLarge(
                f"the name {quoted(name)} is past the limit of {limits.name_length} characters (--max-name)"
            )
        if not name or name.startswith("@") or name == "__metadata__":
            raise Invalid(f"{quoted(name)} cannot name a tensor: it is empty, reserved or starts with '@'")
        if given[name].ndim > limits.rank:
            raise TooLarge(
                f"parameters {quoted(name)} is past the limit of {limits.rank} dimensions (--max-rank)"
            )
        buffer = not is_float(dtype) or policy.is_buffer(name)
        tensors[name] = TensorInfo(CODES[dtype], given[name].shape, buffer, 0)
    if tensors:
        policy.require_matches(tensors)
    return regroup(replace(session, tensors=tensors), dtypes)


def regroup(session: Session, names: Collection[str]) -> Session:
    """The session with each of `names` in its group, whose rule must be able to take it."""
    policy = session.policy
    tensors = dict(session.tensors)
    for name in names:
        frozen = policy.is_frozen(name) or tensors[name].code in OPAQUE
        info = replace(tensors[name], group=policy.group_of(name), frozen=frozen)
        tensors[name] = info
        try:
            if info.optimized:
                policy.rules[info.group].slots(info.shape)
        except Invalid as error:
            raise Invalid(f"parameters {quoted(name)}: {error.detail}") from None
    return replace(session, tensors=tensors)


def accept(session: Session, request: Request[Any], *, add: bool) -> Session:
    """Checks the request's parameters, and declares the new ones if they are the first or `add` allows it."""
    given = request.inputs["parameters"]
    new = [name for name in given if name not in session.tensors]
    if new and (add or not session.tensors):
        dtypes = {name: given[name].dtype for name in new}
        if request.command.from_json:  # JSON's numbers are read as float64, and take the `dtype` setting.
            default = BY_NAME[session.policy.settings.dtype]
            dtypes = {name: default if dtype == np.float64 else dtype for name, dtype in dtypes.items()}
        session = declare(session, request, dtypes)
    for name, tensor in given.items():
        if name not in session.tensors and request.command.verb == "set_parameters":
            try:
                session.info("parameters", name)
            except Invalid as error:
                raise Invalid(f'{error.detail} A new tensor needs "add": true') from None
        info = session.info("parameters", name)
        checks.fit_shape(request.inputs, "parameters", name, info.shape)
        checks.require_fit("parameters", name, tensor, info)
    require_finite(session, request.inputs, "parameters")
    return session


def require_finite(session: Session, inputs: Inputs, field: str) -> dict[str, float]:
    """Returns the norm of each float tensor, which the same pass finds. A buffer may hold infinities."""
    floats = {
        name: array for name, array in inputs.on_device(field, session).items() if is_float(array.dtype)
    }
    may_be_infinite = field in ("parameters", "buffers")
    buffers = {
        name: floats.pop(name) for name in list(floats) if may_be_infinite and session.tensors[name].buffer
    }
    norms = dict(zip(floats, checks.norms(inputs.backend, field, inputs[field], floats), strict=True))
    for name, total in zip(buffers, inputs.backend.sum_squares(list(buffers.values())), strict=True):
        if not math.isfinite(total):
            checks.require_no_nan(field, name, inputs[field][name])
        norms[name] = math.sqrt(total) if math.isfinite(total) else math.inf
    return norms


def set_parameters(session: Session, request: Request[requests.SetParameters]) -> Decision:
    if not request.inputs["parameters"]:
        raise Invalid("parameters is empty; send at least one tensor")
    checks.require_no_round(session)
    checks.staleness(session, request.fields.base_version, 0)
    after = accept(session, request, add=request.fields.add)
    if session.participants and after.tensors is not session.tensors:
        raise Conflict("the open round has contributions; close or abandon it before adding tensors")
    return Decision(
        replace(after, version=session.version + bool(session.tensors)), [Assign("parameters")], history={}
    )


def read(session: Session, request: Request[requests.Read], fields: dict[str, Any]) -> Reply:
    if not session.tensors:
        raise Conflict("the session has no parameters yet; PUT them, or send them with the first step")
    rows = request.inputs["rows"]
    names = request.fields.names
    for name, given in rows.items():
        checks.row_indices(name, given, session.info("rows", name).shape)
    if names is not None:
        spelled = spelling.speller(session.tensors, session.policy.settings.tied)
        names = [spelled(name) for name in names]
    for name in names or ():
        session.info("names", name)
    chosen = session.tensors if names is None and not rows else [*(names or ()), *rows]
    if tied := session.policy.settings.tied:
        fields = fields | {"tied": tied}
    if session.policy.settings.federation:
        fields = fields | {
            "round": session.round.number,
            "revision": session.revision(),
            "turn": session.turn(),
        }
    averages = averaged.weights(session, request.arrays, chosen) if request.fields.averaged else None
    return reply_with(session, request, fields, chosen, request.fields.dtype, averages)


def reply_with(
    session: Session,
    request: Request[Any],
    fields: dict[str, Any],
    names: Collection[str],
    dtype: str | None,
    averages: dict[str, Array] | None = None,
) -> Reply:
    """A reply with copies of the named parameters, or of those rows of them that the request names."""
    stored = request.arrays["parameters"] | averages if averages else request.arrays["parameters"]
    xp = request.arrays.backend.xp
    parameters: dict[str, Array] = {}
    rows: dict[str, Array] = {}
    dtypes = {}
    unchecked = set(averages or ())  # A step keeps only the parameter itself within its dtype.
    for name in names:
        parameters[name] = stored[name]
        dtypes[name] = session.tensors[name].dtype
        indices = request.inputs.rows(name)
        if indices is not None:
            rows[name] = xp.asarray(indices)
            parameters[name] = stored[name].take(rows[name], axis=0)
        if dtype and is_float(dtypes[name]):
            if LARGEST[BY_NAME[dtype]] < LARGEST[dtypes[name]]:
                unchecked.add(name)
            dtypes[name] = BY_NAME[dtype]
    body, views = request.arrays.export(fields, {"parameters": parameters, "rows": rows}, dtypes)
    for name in sorted(unchecked):
        already_infinite = int(xp.isinf(parameters[name]).sum()) if session.tensors[name].buffer else 0
        if _infinities(views[name]) > already_infinite:
            raise NotFinite(
                f"tensor {quoted(name)} holds values too large for {dtypes[name]}; ask for a wider dtype"
            )
    return Reply(200, fields, body)


def _infinities(tensor: Tensor) -> int:
    # On the bits, because NumPy's arithmetic on 16-bit floats is slow.
    bits = np.dtype(f"u{tensor.itemsize}")
    infinity = np.array(np.inf, tensor.dtype).view(bits)
    return int(np.count_nonzero((tensor.view(bits) & infinity) == infinity))
