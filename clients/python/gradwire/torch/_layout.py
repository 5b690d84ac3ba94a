"""Changing which tensors a session has, or their shapes and state. Each function is collective."""

from collections.abc import Collection, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch.optim import Optimizer

from gradwire import _adapters, codec
from gradwire.dtypes import Tensor
from gradwire.errors import Conflict
from gradwire.torch import _state
from gradwire.torch._arrays import shapes_of, to_array
from gradwire.torch._rules import Hyperparameters, stored_groups, stored_settings
from gradwire.torch._sync import SessionSync
from gradwire.torch._weights import Weights


def regroup(sync: SessionSync, optimizer: Optimizer) -> None:
    """Follows a change in which parameters the optimizer has."""
    weights = Weights(optimizer.param_groups, sync.weights)
    new = {name: p for name, p in weights.parameters.items() if name not in sync.weights.parameters}
    if not weights.extends or sync.ranks.on_leader(lambda: any(p in sync.dropped for p in new.values())):
        replace(sync, optimizer)
        return
    status = sync.own_status()
    claimed = _claim(sync, weights, status)
    settings = status["settings"]
    hyperparameters = Hyperparameters(sync.kind, optimizer, weights.names)
    fresh = {name: to_array(p) for name, p in new.items() if name not in claimed}
    if fresh:
        added = hyperparameters.groups(optimizer.param_groups, len(sync.weights.names), fresh)
        # One write, so that a refused group leaves no tensor behind.
        sync.store(fresh, add=True, groups=[*added, *(settings["groups"] or ())])
        weights.remember(sync.ranks.tensors_from_leader(lambda: sync.session.read(list(fresh))))
        status = sync.own_status()
    _fetch(sync, weights, claimed)
    sync.weights = weights
    sync.hyperparameters = hyperparameters
    sync.note_status(status)


def replace(
    sync: SessionSync,
    optimizer: Optimizer,
    state: _state.State | None = None,
    masters: Mapping[str, Tensor] | None = None,
    counters: Mapping[str, Any] | None = None,
    new_settings: bool = False,
) -> None:
    """Loads the optimizer's parameters into the session. What is not given stays as it is."""
    weights = Weights(optimizer.param_groups, sync.weights)
    hyperparameters = Hyperparameters(sync.kind, optimizer, weights.names)
    status = sync.own_status()
    with sync.explaining_stale():
        sync.outdated.refuse(sync.weights.parameters, sync.version)
    claimed = _claim(sync, weights, status)
    carried = sync.unclaimed - claimed.keys()
    _fetch(sync, weights, claimed)
    arrays = weights.arrays()
    sync.ranks.require_same(arrays)
    buffers = sync.ranks.on_leader(sync.buffers.arrays)

    def load() -> dict[str, Any]:
        checkpoint = sync.checkpoint()
        fields = codec.decode(checkpoint)[0]
        whole = sync.state_in(checkpoint) if state is None else state
        whole = _state.read(checkpoint, sync.kind, claimed) | whole
        if new_settings or weights.names != sync.weights.names:
            settings = hyperparameters.settings(optimizer.param_groups)
            settings["groups"] += stored_groups(status["settings"], sorted(carried))
        else:  # The steps go on carrying what differs, so a `schedule` applies where it did.
            settings = stored_settings(status["settings"], [*weights.parameters, *sorted(carried)])
        file = _state.write(
            whole,
            weights.parameters,
            {**_kept_masters(sync, checkpoint, weights, arrays), **(masters or {})},
            buffers=buffers,
            carried=(checkpoint, carried),
            settings=settings,
            **{"step": fields["step"], "schedule_memory": fields["schedule_memory"], **(counters or {})},
        )
        with sync.explaining_stale():
            loaded = sync.session.load(file, base_version=sync.version, session_id=sync.id)
        sync.dropped = _state.only(whole, weights.parameters.values(), inside=False)
        return loaded

    status = sync.ranks.on_leader(load)
    weights.remember(weights.as_stored(masters or {}))
    sync.buffers.remember(buffers)
    sync.weights = weights
    sync.hyperparameters = hyperparameters
    sync.note_status(status)


def _kept_masters(
    sync: SessionSync, checkpoint: Tensor, weights: Weights, arrays: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """The checkpoint's float32 masters, under the names of `weights` and with the edits in `arrays`."""
    # A parameter that is known by its position gets another name when an earlier one is dropped.
    old_names = {id(parameter): name for name, parameter in sync.weights.parameters.items()}
    stored = _state.masters(checkpoint)
    kept = {}
    for name, parameter in weights.parameters.items():
        master = stored.get(old_names.get(id(parameter), name))
        if master is not None and arrays[name].itemsize == 2:
            kept[name] = _state.with_edits(master, arrays[name])
    return kept


def _claim(sync: SessionSync, weights: Weights, status: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """The new parameters that the session has already, from the run that this one resumed."""
    claimed = {name: p for name, p in weights.parameters.items() if name in sync.unclaimed}
    ours = set(map(id, sync.weights.parameters.values()))
    if moved := [name for name, parameter in claimed.items() if id(parameter) in ours]:
        raise Conflict(
            f"this change renames a parameter to {moved[0]!r}, which is another tensor of the resumed "
            "session; add the earlier run's groups first"
        )
    _adapters.require_tensors(status, shapes_of(claimed))
    return claimed


def _fetch(sync: SessionSync, weights: Weights, names: Collection[str]) -> None:
    if not names:
        return
    with sync.displaced.pulling(weights, names) if sync.displaced else nullcontext():
        weights.take(sync.ranks.tensors_from_leader(lambda: sync.session.read(list(names))), {}, {})
