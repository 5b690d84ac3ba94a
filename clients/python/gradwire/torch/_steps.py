"""Moving weights between a model and its session: by a step, a pull or a push. Each is collective."""

from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer

from gradwire.dtypes import Tensor, is_float
from gradwire.torch import _state
from gradwire.torch._layout import replace
from gradwire.torch._sync import SessionSync


def step(sync: SessionSync, optimizer: Optimizer, metrics: Mapping[str, Any] | None) -> None:
    gradients = sync.weights.gradients(sync.kind, optimizer.param_groups)
    sync.ranks.merge(gradients, sync.weights.parameters)
    if not gradients.values:
        return
    if sync.displaced:
        sync.displaced.require_model(sync.weights)
        sync.displaced = None
    edits, views = sync.weights.compare_before(gradients)
    sync.ranks.require_same(edits)
    buffers = _changed_buffers(sync)
    if (edits or buffers) and _is_recast(sync, edits, buffers):
        replace(sync, optimizer)
        edits = {}
        buffers = {}
    fields = sync.hyperparameters.overrides(optimizer.param_groups)
    fields |= {
        "parameters": edits | buffers,
        "rows": gradients.rows,
        "metrics": metrics,
        "session_id": sync.id,
    }
    with sync.explaining_stale():
        sync.outdated.refuse(edits, sync.version)
        reply = sync.ranks.tensors_from_leader(
            lambda: sync.session.step(gradients.values, base_version=sync.version, **fields)
        )
    if edits:
        sync.weights.remember({n: a for n, a in edits.items() if n not in reply or n in reply.rows})
    sync.buffers.remember(buffers)
    sync.weights.take(reply, reply.rows, views)
    sync.outdated.note_step(sync.version, reply, sync.weights.parameters)
    sync.note_counters(reply.info)


def pull(sync: SessionSync, /, **settings: Any) -> None:
    """Takes the session's weights. Its hyperparameters stay, since other writers' steps rest on them."""
    status = sync.usable_status()
    # The tensors are typed, so `dtype` never mattered, and a running session cannot take it.
    if changes := {name: value for name, value in settings.items() if name != "dtype"}:
        status = sync.ranks.on_leader(lambda: sync.session.configure(**changes))
    buffers = [name for name in sync.buffers.names if name in status["tensors"]]
    reply = sync.ranks.tensors_from_leader(lambda: sync.session.read([*sync.weights.parameters, *buffers]))
    sync.buffers.take({name: reply.pop(name) for name in buffers})
    sync.weights.take(reply, {}, {})
    sync.outdated.clear()
    sync.displaced = None
    sync.note_status(status)
    sync.note_counters(reply.info)


def push(sync: SessionSync, optimizer: Optimizer, overwrite: bool, with_buffers: bool = True) -> None:
    sync.displaced = None
    edits = sync.weights.arrays() if overwrite else sync.weights.edits()
    sync.ranks.require_same(edits)
    if overwrite:
        buffers = sync.ranks.on_leader(sync.buffers.arrays)
    else:
        buffers = _changed_buffers(sync) if with_buffers else {}
    if not edits and not buffers:
        return
    sync.note_status(sync.usable_status() if overwrite else sync.own_status())
    if overwrite:
        sync.outdated.clear()
    if _is_recast(sync, edits, buffers):
        replace(sync, optimizer)
        return
    sync.store(_with_masters(sync, edits) | buffers)
    sync.weights.remember(edits)
    sync.buffers.remember(buffers)


def _is_recast(sync: SessionSync, edits: Mapping[str, Tensor], buffers: Mapping[str, Tensor]) -> bool:
    return sync.weights.recast(edits) or sync.buffers.recast(buffers)


def _changed_buffers(sync: SessionSync) -> dict[str, Tensor]:
    """The session holds the leader's buffers."""
    return sync.ranks.on_leader(sync.buffers.changed) if sync.buffers.names else {}


def _with_masters(sync: SessionSync, edits: dict[str, Tensor]) -> dict[str, Tensor]:
    """The edits, in which the untouched elements of a 16-bit tensor keep their float32 masters."""
    narrow = [name for name, array in edits.items() if array.itemsize == 2 and is_float(array.dtype)]
    if not narrow:
        return edits
    masters = sync.ranks.tensors_from_leader(lambda: sync.session.read(narrow, dtype="float32"))
    return edits | {name: _state.with_edits(master, edits[name]) for name, master in masters.items()}
