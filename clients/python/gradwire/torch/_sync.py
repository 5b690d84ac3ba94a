"""Keeping a session in step with a torch optimizer's parameters, groups and state."""

import glob
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer

from gradwire import _adapters, codec, spelling
from gradwire.client import Client
from gradwire.dtypes import Tensor, is_float
from gradwire.errors import Conflict, Stale
from gradwire.torch import _state
from gradwire.torch._arrays import checksum, shape_of, to_array, to_tensor
from gradwire.torch._buffers import Buffers
from gradwire.torch._extras import Extras
from gradwire.torch._ranks import Alone
from gradwire.torch._resume import Displaced
from gradwire.torch._rules import Hyperparameters, stored_groups, stored_settings
from gradwire.torch._weights import Weights

_REMEDY = "optimizer.pull() takes the session's weights; optimizer.push(overwrite=True) keeps the model's"


def _shapes(parameters: Mapping[str, torch.Tensor]) -> dict[str, tuple[int, ...]]:
    return {name: shape_of(parameter) for name, parameter in parameters.items()}


def _as_stored(weights: Weights, masters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """What a session that was given `weights` and `masters` returns."""
    arrays = weights.arrays()
    return arrays | {name: master.astype(arrays[name].dtype) for name, master in masters.items()}


def _counters(state: _state.State, extras: Extras | None, otherwise: int) -> dict[str, Any]:
    """The fields of a checkpoint that say how far a loaded state's run had come."""
    if extras:
        return {"step": extras.steps, "schedule_memory": extras.schedule_memory}
    counted = _state.count(state)
    return {"step": otherwise if counted is None else counted}


class SessionSync:
    """Each method that writes is collective, and changes this object only once the session has accepted."""

    def __init__(
        self,
        optimizer: Optimizer,
        kind: type[Optimizer],
        client: Client,
        name: str,
        ranks: Alone,
        model: torch.nn.Module | None,
    ) -> None:
        self.kind = kind
        self.session = client.session(name)
        self._client = client
        self.ranks = ranks
        self.version = 0
        self.steps = 0
        self.id = ""  # tells the session from another of the same name and version
        self._unclaimed: set[str] = set()  # the session's other tensors: an earlier run added their groups
        self._dropped: _state.State = defaultdict(dict)  # torch keeps a parameter's state for its return
        self._outdated = _adapters.Outdated()
        self._displaced: Displaced | None = None
        self._model = model
        self.weights = Weights(optimizer.param_groups, model=model)
        self.buffers = Buffers(model)
        self._hyperparameters = Hyperparameters(kind, optimizer, self.weights.names)

    def open(self, optimizer: Optimizer, if_exists: _adapters.IfExists, settings: dict[str, Any]) -> None:
        weights = self.weights
        extras = Extras.find(optimizer.param_groups, optimizer.state)
        state = _state.only(optimizer.state, weights.parameters.values())
        if extras:
            state = defaultdict(dict, {parameter: dict(entry) for parameter, entry in state.items()})
            _state.unround(state, weights.parameters.values(), extras.wide_state)
        status = self.ranks.on_leader(
            lambda: _adapters.resumable(self.session, if_exists, self.kind.__name__)
        )
        if status is None:
            self._create(optimizer, state, extras, if_exists, settings)
            return
        spelled = spelling.speller(status["tensors"], {})
        self.weights = weights = Weights(optimizer.param_groups, model=self._model, spelled=spelled)
        self._hyperparameters = Hyperparameters(self.kind, optimizer, weights.names)
        displaced = Displaced()
        with displaced.pulling(weights, weights.parameters):
            self.pull(**({} if status["settings"]["script_owns_lr"] else {"script_owns_lr": True}) | settings)
        self._displaced = displaced
        # One of several writers must not take the others' steps back.
        if not status["settings"]["max_staleness"] and self._is_own_checkpoint(state, extras):
            self.load(optimizer, state, extras)

    def _is_own_checkpoint(self, state: _state.State, extras: Extras | None) -> bool:
        """Whether this session's run saved the state. Otherwise the run began with it, and has gone on."""
        if extras and extras.session == self.session.name:
            return True
        counted = _state.count(state)
        if not counted:
            return False
        first_record = self.ranks.on_leader(lambda: self.session.history(limit=1))
        return any(counted > record.get("step", counted) for record in first_record)

    def _create(
        self,
        optimizer: Optimizer,
        state: _state.State,
        extras: Extras | None,
        if_exists: _adapters.IfExists,
        settings: dict[str, Any],
    ) -> None:
        weights = self.weights
        masters = self._saved_masters(extras)

        def create() -> dict[str, Any]:
            whole = {
                "script_owns_lr": True,
                **settings,
                **self._hyperparameters.settings(optimizer.param_groups),
            }
            whole["buffers"] = [*map(glob.escape, self.buffers.names)]
            whole["default_buffers"] = False  # Whatever its name, the optimizer steps each parameter.
            counters = _counters(state, extras, otherwise=0)
            file = _state.write(
                state, weights.parameters, masters, buffers=self.buffers.arrays(), settings=whole, **counters
            )
            choice: Any = "replace" if if_exists == "replace" else "error"
            return self._client.restore(self.session.name, file, if_exists=choice).status()

        self._note_status(self.ranks.on_leader(create))
        # Each rank remembers the leader's weights. If its own differ, the next step finds that as an edit.
        if self.ranks.count == 1:
            stored = _as_stored(weights, masters) | self.buffers.arrays()
        else:
            stored = self.ranks.tensors_from_leader(self.session.parameters)
        weights.remember({name: stored.pop(name) for name in weights.parameters})
        self.buffers.remember(stored)

    def _saved_masters(self, extras: Extras | None) -> dict[str, Tensor]:
        """They are stored even if the model has other weights, since it may be loaded after the optimizer."""
        saved = zip(self.weights.parameters.items(), extras.masters, strict=True) if extras else ()
        return {
            name: to_array(master)
            for (name, parameter), master in saved
            if master is not None and parameter.itemsize == 2 and master.shape == parameter.shape
        }

    def _note_counters(self, counters: Mapping[str, Any]) -> None:
        self.version = counters["version"]
        self.steps = counters["step"]
        self.id = counters.get("id", self.id)

    def _note_status(self, status: Mapping[str, Any]) -> None:
        self._hyperparameters.note_stored(status["settings"])
        self._unclaimed = status["tensors"].keys() - self.weights.parameters.keys() - set(self.buffers.names)
        self._note_counters(status)

    def _own_status(self) -> dict[str, Any]:
        """The status, provided that nobody else has written."""
        status = self.ranks.on_leader(self.session.status)
        with self._explaining_stale():
            if (status["id"], status["version"]) != (self.id, self.version):
                raise Stale("", version=status["version"])
        return status

    def _explaining_stale(self) -> AbstractContextManager[None]:
        return _adapters.sole_writer(self.session, self.version, _REMEDY)

    def _checkpoint(self) -> Tensor:
        checkpoint = self.session.checkpoint()
        # The id is read afterwards. An id is never used twice, so it then vouches for the checkpoint too.
        status = self.session.status()
        if status["id"] != self.id:
            with self._explaining_stale():
                raise Stale("", version=status["version"])
        return checkpoint

    def state(self) -> _state.State:
        return _state.read(self._checkpoint(), self.kind, self.weights.parameters) | self._dropped

    def save(self, weights: Weights, edited: _state.State | None) -> tuple[_state.State, Extras]:
        """The state of `weights`, which is the `edited` one if there is one, and what goes with it."""
        checkpoint = self._checkpoint()
        state = edited
        if state is None:
            state = _state.read(checkpoint, self.kind, self.weights.parameters) | self._dropped
        stored = _state.masters(checkpoint)
        names = {id(parameter): name for name, parameter in self.weights.parameters.items()}
        fields = codec.decode(checkpoint)[0]
        extras = Extras(self.session.name, fields["step"], fields["schedule_memory"], [], [], [])
        for parameter in weights.parameters.values():
            array = to_array(parameter)
            master = stored.get(names.get(id(parameter), "")) if array.itemsize == 2 else None
            extras.checksums.append(checksum(array))
            extras.masters.append(None if master is None else to_tensor(master.copy(), parameter))
            extras.wide_state.append({} if master is None else dict(state.get(parameter, {})))
        # torch's format has no place for the state of a parameter that has left the groups.
        return _state.only(state, weights.parameters.values()), extras

    def load(self, optimizer: Optimizer, state: _state.State, extras: Extras | None) -> None:
        masters = self._saved_masters(extras)

        def compare() -> tuple[bool, bool]:
            """Whether the session holds all this already, and whether it has any state."""
            checkpoint = self._checkpoint()
            stored = _state.read(checkpoint, self.kind, self.weights.parameters)
            stored_masters = _state.masters(checkpoint)
            same = (
                not _state.differs(state, stored)
                and (extras is None or extras.steps == self.steps)
                and all(
                    np.array_equal(master, stored_masters.get(name, ())) for name, master in masters.items()
                )
            )
            return same, bool(stored)

        same, has_state = self.ranks.on_leader(compare)
        if extras and extras.steps == self.steps and state and not same and not masters:
            extras = None  # A local optimizer has gone on from them, or the state would be the session's.
        if self._displaced and (extras or self._is_from_another_step(state, same, has_state)):
            self._displaced.put_back(self.weights, self.buffers, extras)
        # Trainers reload the state that they have just read, which should not cost a new version.
        if not same:
            counters = _counters(state, extras, otherwise=self.steps)
            is_own = extras is not None and extras.session == self.session.name
            if is_own:
                self._unclaimed = set()  # The run added those after the checkpoint, and will again.
            self.replace(optimizer, state, masters, counters, new_settings=not is_own)
        self._dropped.clear()

    def _is_from_another_step(self, state: _state.State, same: bool, has_state: bool) -> bool:
        """Judges a state that plain torch saved, which has no checksums to tell its weights by."""
        if not state:
            return not has_state  # It resets an optimizer that has state, and is a checkpoint of any other.
        counted = _state.count(state)
        return not same if counted is None else counted != self.steps

    def step(self, optimizer: Optimizer, metrics: Mapping[str, Any] | None) -> None:
        gradients = self.weights.gradients(self.kind, optimizer.param_groups)
        self.ranks.merge(gradients, self.weights.parameters)
        if not gradients.values:
            return
        if self._displaced:
            self._displaced.require_model(self.weights)
            self._displaced = None
        edits = self.weights.edits(gradients)
        self.ranks.require_same(edits)
        buffers = self._changed_buffers()
        if self.weights.recast(edits) or self.buffers.recast(buffers):
            self.replace(optimizer)
            edits = {}
            buffers = {}
        fields = self._hyperparameters.overrides(optimizer.param_groups)
        fields |= {
            "parameters": edits | buffers,
            "rows": gradients.rows,
            "metrics": metrics,
            "session_id": self.id,
        }
        with self._explaining_stale():
            self._outdated.refuse(edits, self.version)
            reply = self.ranks.tensors_from_leader(
                lambda: self.session.step(gradients.values, base_version=self.version, **fields)
            )
        if edits:
            self.weights.remember({n: a for n, a in edits.items() if n not in reply or n in reply.rows})
        self.buffers.remember(buffers)
        self.weights.take(reply, reply.rows)
        self._outdated.note_step(self.version, reply, self.weights.parameters)
        self._note_counters(reply.info)

    def _changed_buffers(self) -> dict[str, Tensor]:
        """The session holds the leader's buffers."""
        return self.ranks.on_leader(self.buffers.changed) if self.buffers.names else {}

    def _usable_status(self) -> dict[str, Any]:
        """The status, whoever wrote last, provided that the session can run this optimizer."""
        status = self.ranks.on_leader(self.session.status)
        _adapters.require_unfederated(status)
        _adapters.require_tensors(status, _shapes(self.weights.parameters))
        self._hyperparameters.note_stored(status["settings"])
        return status

    def pull(self, **settings: Any) -> None:
        """Takes the session's weights. Its hyperparameters stay, since other writers' steps rest on them."""
        status = self._usable_status()
        # The tensors are typed, so `dtype` never mattered, and a running session cannot take it.
        if changes := {name: value for name, value in settings.items() if name != "dtype"}:
            status = self.ranks.on_leader(lambda: self.session.configure(**changes))
        buffers = [name for name in self.buffers.names if name in status["tensors"]]
        reply = self.ranks.tensors_from_leader(
            lambda: self.session.read([*self.weights.parameters, *buffers])
        )
        self.buffers.take({name: reply.pop(name) for name in buffers})
        self.weights.take(reply, {})
        self._outdated.clear()
        self._displaced = None
        self._note_status(status)
        self._note_counters(reply.info)

    def push(self, optimizer: Optimizer, overwrite: bool, with_buffers: bool = True) -> None:
        self._displaced = None
        edits = self.weights.arrays() if overwrite else self.weights.edits()
        self.ranks.require_same(edits)
        buffers = self._changed_buffers() if with_buffers else {}
        if overwrite:
            buffers = self.ranks.on_leader(self.buffers.arrays)
        if edits or buffers:
            self._note_status(self._usable_status() if overwrite else self._own_status())
            if overwrite:
                self._outdated.clear()
            if self.weights.recast(edits) or self.buffers.recast(buffers):
                self.replace(optimizer)
            else:
                self._store(self._with_masters(edits) | buffers)
                self.weights.remember(edits)
                self.buffers.remember(buffers)

    def _with_masters(self, edits: dict[str, Tensor]) -> dict[str, Tensor]:
        """The edits, in which the untouched elements of a 16-bit tensor keep their float32 masters."""
        narrow = [name for name, array in edits.items() if array.itemsize == 2 and is_float(array.dtype)]
        if not narrow:
            return edits
        masters = self.ranks.tensors_from_leader(lambda: self.session.read(narrow, dtype="float32"))
        return edits | {name: _state.with_edits(master, edits[name]) for name, master in masters.items()}

    def _store(self, arrays: Mapping[str, Tensor], **options: Any) -> None:
        with self._explaining_stale():
            self._outdated.refuse(arrays, self.version)
            self.version = self.ranks.on_leader(
                lambda: self.session.set_parameters(arrays, base_version=self.version, **options)
            )

    def _claim(self, weights: Weights, status: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """The new parameters that the session has already, from the run that this one resumed."""
        claimed = {name: p for name, p in weights.parameters.items() if name in self._unclaimed}
        ours = set(map(id, self.weights.parameters.values()))
        if moved := [name for name, parameter in claimed.items() if id(parameter) in ours]:
            raise Conflict(
                f"this change renames a parameter to {moved[0]!r}, which is another tensor of the resumed "
                "session; add the earlier run's groups first"
            )
        _adapters.require_tensors(status, _shapes(claimed))
        return claimed

    def _fetch(self, weights: Weights, names: Collection[str]) -> None:
        if not names:
            return
        with self._displaced.pulling(weights, names) if self._displaced else nullcontext():
            weights.take(self.ranks.tensors_from_leader(lambda: self.session.read(list(names))), {})

    def regroup(self, optimizer: Optimizer) -> None:
        """Follows a change in which parameters the optimizer has."""
        weights = Weights(optimizer.param_groups, self.weights)
        new = {name: p for name, p in weights.parameters.items() if name not in self.weights.parameters}
        if not weights.extends or self.ranks.on_leader(lambda: any(p in self._dropped for p in new.values())):
            self.replace(optimizer)
            return
        status = self._own_status()
        claimed = self._claim(weights, status)
        settings = status["settings"]
        hyperparameters = Hyperparameters(self.kind, optimizer, weights.names)
        fresh = {name: to_array(p) for name, p in new.items() if name not in claimed}
        if fresh:
            added = hyperparameters.groups(optimizer.param_groups, len(self.weights.names), fresh)
            # One write, so that a refused group leaves no tensor behind.
            self._store(fresh, add=True, groups=[*added, *(settings["groups"] or ())])
            weights.remember(self.ranks.tensors_from_leader(lambda: self.session.read(list(fresh))))
            status = self._own_status()
        self._fetch(weights, claimed)
        self.weights = weights
        self._hyperparameters = hyperparameters
        self._note_status(status)

    def replace(
        self,
        optimizer: Optimizer,
        state: _state.State | None = None,
        masters: Mapping[str, Tensor] | None = None,
        counters: Mapping[str, Any] | None = None,
        new_settings: bool = False,
    ) -> None:
        """Loads the optimizer's parameters into the session. What is not given stays as it is."""
        weights = Weights(optimizer.param_groups, self.weights)
        hyperparameters = Hyperparameters(self.kind, optimizer, weights.names)
        status = self._own_status()
        with self._explaining_stale():
            self._outdated.refuse(self.weights.parameters, self.version)
        claimed = self._claim(weights, status)
        carried = self._unclaimed - claimed.keys()
        self._fetch(weights, claimed)
        arrays = weights.arrays()
        self.ranks.require_same(arrays)
        buffers = self.ranks.on_leader(self.buffers.arrays)

        def load() -> dict[str, Any]:
            checkpoint = self._checkpoint()
            fields = codec.decode(checkpoint)[0]
            whole = state
            if whole is None:
                whole = _state.read(checkpoint, self.kind, self.weights.parameters) | self._dropped
            whole = _state.read(checkpoint, self.kind, claimed) | whole
            # A parameter that is known by its position gets another name when an earlier one is dropped.
            old_names = {id(parameter): name for name, parameter in self.weights.parameters.items()}
            stored = _state.masters(checkpoint)
            kept = {}
            for name, parameter in weights.parameters.items():
                master = stored.get(old_names.get(id(parameter), name))
                if master is not None and arrays[name].itemsize == 2:
                    kept[name] = _state.with_edits(master, arrays[name])
            if new_settings or weights.names != self.weights.names:
                settings = hyperparameters.settings(optimizer.param_groups)
                settings["groups"] += stored_groups(status["settings"], sorted(carried))
            else:  # The steps go on carrying what differs, so a `schedule` applies where it did.
                settings = stored_settings(status["settings"], [*weights.parameters, *sorted(carried)])
            file = _state.write(
                whole,
                weights.parameters,
                {**kept, **(masters or {})},
                buffers=buffers,
                carried=(checkpoint, carried),
                settings=settings,
                **{"step": fields["step"], "schedule_memory": fields["schedule_memory"], **(counters or {})},
            )
            with self._explaining_stale():
                loaded = self.session.load(file, base_version=self.version, session_id=self.id)
            self._dropped = _state.only(whole, weights.parameters.values(), inside=False)
            return loaded

        status = self.ranks.on_leader(load)
        weights.remember(_as_stored(weights, masters or {}))
        self.buffers.remember(buffers)
        self.weights = weights
        self._hyperparameters = hyperparameters
        self._note_status(status)
