"""Keeping a session in step with a torch optimizer's parameters, groups and state."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.optim import Optimizer

from gradwire import _adapters
from gradwire.client import Client
from gradwire.dtypes import Tensor
from gradwire.errors import Stale
from gradwire.torch import _state
from gradwire.torch._arrays import shape_of, to_array
from gradwire.torch._ranks import Alone
from gradwire.torch._rules import Hyperparameters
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
        self._resumed: set[str] = set()
        self.weights = Weights(optimizer.param_groups)
        self._hyperparameters = Hyperparameters(kind, optimizer, self.weights.names)

    def open(self, optimizer: Optimizer, if_exists: _adapters.IfExists, settings: dict[str, Any]) -> None:
        weights = self.weights
        status = self._ranks.lead(lambda: _adapters.resumable(self.session, if_exists, self.kind.__name__))
        if status:
            self.pull(**settings)
            self._resumed = status["tensors"].keys() - weights.parameters.keys()
            return
        arrays: Mapping[str, Tensor] = weights.arrays()

        def create() -> dict[str, Any]:
            whole = {**settings, **self._hyperparameters.settings(), "buffers": ()}
            file = _state.write(optimizer.state, weights.parameters, {}, step=0, settings=whole)
            choice: Any = "replace" if if_exists == "replace" else "error"
            return self._client.restore(self.session.name, file, if_exists=choice).status()

        self._reach(self._ranks.lead(create))
        # Against the leader's weights, those of a rank that started otherwise are edits, and are not lost.
        weights.remember(arrays if type(self._ranks) is Alone else self._ranks.reply(self.session.parameters))

    def _reach(self, counters: Mapping[str, Any]) -> None:
        self.version, self.steps = counters["version"], counters["step"]
        self._id = counters.get("id", self._id)

    def _own_status(self) -> dict[str, Any]:
        """The status, provided that nobody else has written."""
        status = self._ranks.lead(self.session.status)
        with self._guard():
            if (status["id"], status["version"]) != (self._id, self.version):
                raise Stale("", version=status["version"])
        return status

    def _guard(self) -> AbstractContextManager[None]:
        return _adapters.sole_writer(self.session, self.version, _REMEDY)

    def state(self) -> _state.State:
        return _state.read(self.session.checkpoint(), self.kind, self.weights.parameters)

    def load(self, optimizer: Optimizer, state: _state.State) -> None:
        # Trainers reload the state that they have just read, which should not cost the session its history.
        if self._ranks.lead(lambda: _state.differs(state, self.state())):
            self.replace(optimizer, lambda: state)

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

    def _reclaim(self, **settings: Any) -> dict[str, Any]:
        """The status, once the session has our hyperparameters: another writer may have set its own."""
        _adapters.require_tensors(self._ranks.lead(self.session.status), _shapes(self.weights.parameters))
        return self._ranks.lead(
            lambda: self.session.configure(**settings, **self._hyperparameters.settings())
        )

    def pull(self, **settings: Any) -> None:
        status = self._reclaim(**settings)
        reply = self._ranks.reply(lambda: self.session.read(list(self.weights.parameters)))
        self.weights.take(reply, {})
        self._reach(status | reply.info)

    def push(self, optimizer: Optimizer, overwrite: bool) -> None:
        edits = self.weights.arrays() if overwrite else self.weights.edits()
        self._ranks.require_same(edits)
        if edits:
            self._reach(self._reclaim() if overwrite else self._own_status())
            if self.weights.recast(edits):
                self.replace(optimizer, self.state)
            else:
                self._store(edits)
                self.weights.remember(edits)

    def _store(self, arrays: Mapping[str, Tensor], add: bool = False) -> None:
        with self._guard():
            self.version = self._ranks.lead(
                lambda: self.session.set_parameters(arrays, add=add, base_version=self.version)
            )

    def regroup(self, optimizer: Optimizer) -> None:
        """Follows a change in which parameters the optimizer has."""
        weights = Weights(optimizer.param_groups, self.weights)
        status = self._own_status()
        new = {name: p for name, p in weights.parameters.items() if name not in self.weights.parameters}
        # A resumed session has the groups that the earlier run added. Other names in use are leftovers.
        known = new.keys() & status["tensors"].keys()
        if not (known <= self._resumed and weights.extends):
            self.replace(optimizer, self.state)
            return
        _adapters.require_tensors(status, _shapes({name: new[name] for name in known}))
        hyperparameters = Hyperparameters(self.kind, optimizer, weights.names)
        if fresh := {name: to_array(p) for name, p in new.items() if name not in known}:
            self._store(fresh, add=True)
        self._ranks.lead(lambda: self.session.configure(**hyperparameters.settings()))
        if new:
            held = self._ranks.reply(lambda: self.session.read(list(new)))
            weights.remember(held)
            weights.take({name: held[name] for name in known}, {})
        self.weights, self._hyperparameters = weights, hyperparameters

    def replace(self, optimizer: Optimizer, state: Callable[[], _state.State]) -> None:
        """Makes the session anew from the optimizer and `state`, with the settings that it had."""
        weights = Weights(optimizer.param_groups, self.weights)
        hyperparameters = Hyperparameters(self.kind, optimizer, weights.names)
        arrays = weights.arrays()
        self._ranks.require_same(arrays)
        status = self._own_status()

        def restore() -> dict[str, Any]:
            narrow = [
                name for name, array in arrays.items() if array.itemsize == 2 and name in status["tensors"]
            ]
            masters: Mapping[str, Tensor] = self.session.read(narrow, dtype="float32") if narrow else {}
            settings = status["settings"] | hyperparameters.settings()
            file = _state.write(
                state(),
                weights.parameters,
                masters,
                step=self.steps,
                version=self.version + 1,
                settings=settings,
            )
            return self._client.restore(self.session.name, file, if_exists="replace").status()

        self._reach(self._ranks.lead(restore))
        weights.remember(arrays)
        self.weights, self._hyperparameters = weights, hyperparameters
