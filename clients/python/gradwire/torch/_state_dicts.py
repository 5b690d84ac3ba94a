"""Saving and loading the state of an optimizer that runs in a session."""

from typing import Any

import numpy as np
from torch.optim import Optimizer

from gradwire import codec
from gradwire.dtypes import Tensor
from gradwire.torch import _state
from gradwire.torch._arrays import checksum, to_array, to_tensor
from gradwire.torch._extras import Extras
from gradwire.torch._layout import replace
from gradwire.torch._sync import SessionSync
from gradwire.torch._weights import Weights


def save(sync: SessionSync, weights: Weights, edited: _state.State | None) -> tuple[_state.State, Extras]:
    """The state of `weights`, which is the `edited` one if there is one, and what goes with it."""
    checkpoint = sync.checkpoint()
    state = sync.state_in(checkpoint) if edited is None else edited
    stored = _state.masters(checkpoint)
    names = {id(parameter): name for name, parameter in sync.weights.parameters.items()}
    fields = codec.decode(checkpoint)[0]
    extras = Extras(sync.session.name, fields["step"], fields["schedule_memory"], [], [], [])
    for parameter in weights.parameters.values():
        array = to_array(parameter)
        master = stored.get(names.get(id(parameter), "")) if array.itemsize == 2 else None
        extras.checksums.append(checksum(array))
        extras.masters.append(None if master is None else to_tensor(master.copy(), parameter))
        extras.wide_state.append({} if master is None else dict(state.get(parameter, {})))
    # torch's format has no place for the state of a parameter that has left the groups.
    return _state.only(state, weights.parameters.values()), extras


def load(sync: SessionSync, optimizer: Optimizer, state: _state.State, extras: Extras | None) -> None:
    masters = saved_masters(sync, extras)

    def compare() -> tuple[bool, bool]:
        """Whether the session holds all this already, and whether it has any state."""
        checkpoint = sync.checkpoint()
        stored = _state.read(checkpoint, sync.kind, sync.weights.parameters)
        stored_masters = _state.masters(checkpoint)
        same = (
            not _state.differs(state, stored)
            and (extras is None or extras.steps == sync.steps)
            and all(np.array_equal(master, stored_masters.get(name, ())) for name, master in masters.items())
        )
        return same, bool(stored)

    same, has_state = sync.ranks.on_leader(compare)
    if extras and extras.steps == sync.steps and state and not same and not masters:
        extras = None  # A local optimizer has gone on from them, or the state would be the session's.
    if sync.displaced and (extras or _is_from_another_step(sync, state, same, has_state)):
        sync.displaced.put_back(sync.weights, sync.buffers, extras)
    # Trainers reload the state that they have just read, which should not cost a new version.
    if not same:
        counters = counters_of(state, extras, otherwise=sync.steps)
        is_own = extras is not None and extras.session == sync.session.name
        if is_own:
            sync.unclaimed = set()  # The run added those after the checkpoint, and will again.
        replace(sync, optimizer, state, masters, counters, new_settings=not is_own)
    sync.dropped.clear()


def _is_from_another_step(sync: SessionSync, state: _state.State, same: bool, has_state: bool) -> bool:
    """Judges a state that plain torch saved, which has no checksums to tell its weights by."""
    if not state:
        return not has_state  # It resets an optimizer that has state, and is a checkpoint of any other.
    counted = _state.count(state)
    return not same if counted is None else counted != sync.steps


def saved_masters(sync: SessionSync, extras: Extras | None) -> dict[str, Tensor]:
    """They are stored even if the model has other weights, since it may be loaded after the optimizer."""
    saved = zip(sync.weights.parameters.items(), extras.masters, strict=True) if extras else ()
    return {
        name: to_array(master)
        for (name, parameter), master in saved
        if master is not None and parameter.itemsize == 2 and master.shape == parameter.shape
    }


def counters_of(state: _state.State, extras: Extras | None, otherwise: int) -> dict[str, Any]:
    """The fields of a checkpoint that say how far a loaded state's run had come."""
    if extras:
        return {"step": extras.steps, "schedule_memory": extras.schedule_memory}
    counted = _state.count(state)
    return {"step": otherwise if counted is None else counted}
