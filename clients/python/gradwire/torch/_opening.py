"""Creating the session of a torch optimizer, or resuming it."""

import glob
from collections import defaultdict
from typing import Any

from torch.optim import Optimizer

from gradwire import _adapters, spelling
from gradwire.client import Client
from gradwire.torch import _state
from gradwire.torch._extras import Extras
from gradwire.torch._resume import Displaced
from gradwire.torch._rules import Hyperparameters
from gradwire.torch._state_dicts import counters_of, load, saved_masters
from gradwire.torch._steps import pull
from gradwire.torch._sync import SessionSync
from gradwire.torch._weights import Weights


def open_session(
    sync: SessionSync,
    client: Client,
    optimizer: Optimizer,
    if_exists: _adapters.IfExists,
    settings: dict[str, Any],
) -> None:
    weights = sync.weights
    extras = Extras.find(optimizer.param_groups, optimizer.state)
    state = _state.only(optimizer.state, weights.parameters.values())
    if extras:
        state = defaultdict(dict, {parameter: dict(entry) for parameter, entry in state.items()})
        _state.unround(state, weights.parameters.values(), extras.wide_state)
    status = sync.ranks.on_leader(lambda: _adapters.resumable(sync.session, if_exists, sync.kind.__name__))
    if status is None:
        _create(sync, client, optimizer, state, extras, if_exists, settings)
        return
    spelled = spelling.speller(status["tensors"], {})
    weights = Weights(optimizer.param_groups, model=sync.model, spelled=spelled)
    sync.weights = weights
    sync.hyperparameters = Hyperparameters(sync.kind, optimizer, weights.names)
    displaced = Displaced()
    if not status["settings"]["script_owns_lr"]:
        settings = {"script_owns_lr": True, **settings}
    with displaced.pulling(weights, weights.parameters):
        pull(sync, **settings)
    sync.displaced = displaced
    # One of several writers must not take the others' steps back.
    if not status["settings"]["max_staleness"] and _is_own_checkpoint(sync, state, extras):
        load(sync, optimizer, state, extras)


def _is_own_checkpoint(sync: SessionSync, state: _state.State, extras: Extras | None) -> bool:
    """Whether this session's run saved the state. Otherwise the run began with it, and has gone on."""
    if extras and extras.session == sync.session.name:
        return True
    counted = _state.count(state)
    if not counted:
        return False
    first_record = sync.ranks.on_leader(lambda: sync.session.history(limit=1))
    return any(counted > record.get("step", counted) for record in first_record)


def _create(
    sync: SessionSync,
    client: Client,
    optimizer: Optimizer,
    state: _state.State,
    extras: Extras | None,
    if_exists: _adapters.IfExists,
    settings: dict[str, Any],
) -> None:
    weights = sync.weights
    masters = saved_masters(sync, extras)

    def create() -> dict[str, Any]:
        whole = {
            "script_owns_lr": True,
            **settings,
            **sync.hyperparameters.settings(optimizer.param_groups),
        }
        whole["buffers"] = [*map(glob.escape, sync.buffers.names)]
        whole["default_buffers"] = False  # Whatever its name, the optimizer steps each parameter.
        counters = counters_of(state, extras, otherwise=0)
        file = _state.write(
            state, weights.parameters, masters, buffers=sync.buffers.arrays(), settings=whole, **counters
        )
        return client.restore(sync.session.name, file, if_exists=_adapters.when_taken(if_exists)).status()

    sync.note_status(sync.ranks.on_leader(create))
    # Each rank remembers the leader's weights. If its own differ, the next step finds that as an edit.
    if sync.ranks.count == 1:
        stored = weights.as_stored(masters) | sync.buffers.arrays()
    else:
        stored = sync.ranks.tensors_from_leader(sync.session.parameters)
    weights.remember({name: stored.pop(name) for name in weights.parameters})
    sync.buffers.remember({name: array.copy() for name, array in stored.items()})
