"""Keeping a session in step with a torch optimizer's parameters, groups and state."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.optim import Optimizer

from gradwire import _adapters
from gradwire.client import Client
from gradwire.dtypes import Tensor
from gradwire.errors import Conflict, Stale
from gradwire.torch import _state
from gradwire.torch._arrays import shape_of, to_array
from gradwire.torch._ranks import Alone
from gradwire.torch._rules import Hyperparameters, stored_groups
from gradwire.torch._weights import Weights

_REMEDY = "optimizer.pull() takes the session's weights; optimizer.push(overwrite=True) keeps the model's"


def _shapes(parameters: Mapping[str, torch.Tensor]) -> dict[str, tuple[int, ...]]:
    return {name: shape_of(parameter) for name, parameter in parameters.items()}


class Link:
    """Each method that writes is collective, and changes this object only once the session has accepted."""

    def __init__(self, optimizer: Optimizer, kind: type[Optimizer], client: Client, name: str, ranks: Alone):
        self.kind, self.session = kind, client.session(name)
        self._client, self._ranks = client, ranks
        self.version = self.steps = 0
        self._id = ""  # tells the session from another of the same name and version
        self._unclaimed: set[str] = set()  # the session's other tensors: an earlier run added their groups
        self._dropped: _state.State = defaultdict(dict)  # torch keeps a parameter's state for its return
        self.weights = Weights(optimizer.param_groups)
        self._hyperparameters = Hyperparameters(kind, optimizer, self.weights.names)

    def open(self, optimizer: Optimizer, if_exists: _adapters.IfExists, settings: dict[str, Any]) -> None:
        weights = self.weights
        status = self._ranks.lead(lambda: _adapters.resumable(self.session, if_exists, self.kind.__name__))
        if status:
            self.pull(**settings)
            return
        arrays: Mapping[str, Tensor] = weights.arrays()

        def create() -> dict[str, Any]:
            whole = {**settings, **self._hyperparameters.settings(optimizer.param_groups), "buffers": ()}
            file = _state.write(optimizer.state, weights.parameters, {}, step=0, recount=True, settings=whole)
            choice: Any = "replace" if if_exists == "replace" else "error"
            return self._client.restore(self.session.name, file, if_exists=choice).status()

        self._follow(self._ranks.lead(create))
        # Against the leader's weights, those of a rank that started otherwise are edits, and are not lost.
        weights.remember(arrays if type(self._ranks) is Alone else self._ranks.reply(self.session.parameters))

    def _reach(self, counters: Mapping[str, Any]) -> None:
        self.version, self.steps = counters["version"], counters["step"]
        self._id = counters.get("id", self._id)

    def _follow(self, status: Mapping[str, Any]) -> None:
        self._hyperparameters.hold(status["settings"])
        self._unclaimed = status["tensors"].keys() - self.weights.parameters.keys()
        self._reach(status)

    def _own_status(self) -> dict[str, Any]:
        """The status, provided that nobody else has written."""
        status = self._ranks.lead(self.session.status)
        with self._guard():
            if (status["id"], status["version"]) != (self._id, self.version):
                raise Stale("", version=status["version"])
        return status

    def _guard(self) -> AbstractContextManager[None]:
        return _adapters.sole_writer(self.session, self.version, _REMEDY)

    def _checkpoint(self) -> Tensor:
        checkpoint = self.session.checkpoint()
        status = self.session.status()  # afterwards, since an id never comes back
        if status["id"] != self._id:
            with self._guard():
                raise Stale("", version=status["version"])
        return checkpoint

    def _stored_state(self) -> _state.State:
        return _state.read(self._checkpoint(), self.kind, self.weights.parameters)

    def state(self) -> _state.State:
        return self._stored_state() | self._dropped

    def load(self, optimizer: Optimizer, state: _state.State) -> None:
        # Trainers reload the state that they have just read, which should not cost the session its history.
        if self._ranks.lead(lambda: _state.differs(state, self._stored_state())):
            self.replace(optimizer, lambda: state, recount=True)
        self._dropped.clear()

    def step(self, optimizer: Optimizer, metrics: Mapping[str, Any] | None) -> None:
        gradients = self.weights.gradients(self.kind, optimizer.param_groups)
        self._ranks.merge(gradients, self.weights.parameters)
        if not gradients.values:
            return
        edits = self.weights.edits(gradients)
        self._ranks.require_same(edits)
        if edits and self.weights.recast(edits):
            self.replace(optimizer, self.state)
            edits = {}
        fields = self._hyperparameters.overrides(optimizer.param_groups)
        fields |= {"parameters": edits, "rows": gradients.rows, "metrics": metrics, "session_id": self._id}
        with self._guard():
            reply = self._ranks.reply(
                lambda: self.session.step(gradients.values, base_version=self.version, **fields)
            )
        if edits:
            self.weights.remember({n: a for n, a in edits.items() if n not in reply or n in reply.rows})
        self.weights.take(reply, reply.rows)
        self._reach(reply.info)

    def _rejoin(self) -> dict[str, Any]:
        """The status, whoever wrote last, provided that the session can run this optimizer."""
        status = self._ranks.lead(self.session.status)
        _adapters.require_tensors(status, _shapes(self.weights.parameters))
        self._hyperparameters.hold(status["settings"])
        return status

    def pull(self, **settings: Any) -> None:
        """Leaves the stored hyperparameters alone, since other writers' steps rest on them."""
        status = self._rejoin()
        if settings:
            status = self._ranks.lead(lambda: self.session.configure(**settings))
        reply = self._ranks.reply(lambda: self.session.read(list(self.weights.parameters)))
        self.weights.take(reply, {})
        self._follow(status)
        self._reach(reply.info)

    def push(self, optimizer: Optimizer, overwrite: bool) -> None:
        edits = self.weights.arrays() if overwrite else self.weights.edits()
        self._ranks.require_same(edits)
        if edits:
            self._follow(self._rejoin() if overwrite else self._own_status())
            if self.weights.recast(edits):
                self.replace(optimizer, self.state)
            else:
                self._store(edits)
                self.weights.remember(edits)

    def _store(self, arrays: Mapping[str, Tensor], **options: Any) -> None:
        with self._guard():
            self.version = self._ranks.lead(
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
        if names:
            weights.take(self._ranks.reply(lambda: self.session.read(list(names))), {})

    def regroup(self, optimizer: Optimizer) -> None:
        """Follows a change in which parameters the optimizer has."""
        weights = Weights(optimizer.param_groups, self.weights)
        new = {name: p for name, p in weights.parameters.items() if name not in self.weights.parameters}
        if not weights.extends or self._ranks.lead(lambda: any(p in self._dropped for p in new.values())):
            self.replace(optimizer, self.state)
            return
        status = self._own_status()
        claimed, settings = self._claim(weights, status), status["settings"]
        hyperparameters = Hyperparameters(self.kind, optimizer, weights.names)
        fresh = {name: to_array(p) for name, p in new.items() if name not in claimed}
        if fresh:
            added = hyperparameters.groups(optimizer.param_groups, len(self.weights.names), fresh)
            # One write, so that a refused group leaves no tensor behind.
            self._store(fresh, add=True, groups=[*added, *(settings["groups"] or ())])
            weights.remember(self._ranks.reply(lambda: self.session.read(list(fresh))))
            status = self._own_status()
        self._fetch(weights, claimed)
        self.weights, self._hyperparameters = weights, hyperparameters
        self._follow(status)

    def replace(self, optimizer: Optimizer, state: Callable[[], _state.State], recount: bool = False) -> None:
        """Makes the session anew from the optimizer and `state`, with its other settings and tensors."""
        weights = Weights(optimizer.param_groups, self.weights)
        hyperparameters = Hyperparameters(self.kind, optimizer, weights.names)
        status = self._own_status()
        claimed = self._claim(weights, status)
        carried = self._unclaimed - claimed.keys()
        self._fetch(weights, claimed)
        arrays = weights.arrays()
        self._ranks.require_same(arrays)

        def restore() -> dict[str, Any]:
            narrow = [
                name for name, array in arrays.items() if array.itemsize == 2 and name in status["tensors"]
            ]
            masters: Mapping[str, Tensor] = self.session.read(narrow, dtype="float32") if narrow else {}
            settings = status["settings"] | hyperparameters.settings(optimizer.param_groups)
            settings["groups"] += stored_groups(status["settings"], sorted(carried))
            whole, others = state(), None
            if self._unclaimed:
                others = self._checkpoint(), carried
                whole = _state.read(others[0], self.kind, claimed) | whole
            file = _state.write(
                whole,
                weights.parameters,
                masters,
                step=self.steps,
                recount=recount,
                carried=others,
                version=self.version + 1,
                settings=settings,
            )
            session = self._client.restore(self.session.name, file, if_exists="replace")
            self._dropped = _state.only(whole, weights.parameters.values(), inside=False)
            return session.status()

        status = self._ranks.lead(restore)
        weights.remember(arrays)
        self.weights, self._hyperparameters = weights, hyperparameters
        self._follow(status)
