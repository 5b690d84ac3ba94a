"""What one process knows of its torch optimizer's session, and the checks that it is still so."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.optim import Optimizer

from gradwire import _adapters
from gradwire.client import Session
from gradwire.dtypes import Tensor
from gradwire.errors import Stale
from gradwire.torch import _state
from gradwire.torch._arrays import shapes_of
from gradwire.torch._buffers import Buffers
from gradwire.torch._ranks import Alone
from gradwire.torch._resume import Displaced
from gradwire.torch._rules import Hyperparameters
from gradwire.torch._weights import Weights

_REMEDY = "optimizer.pull() takes the session's weights; optimizer.push(overwrite=True) keeps the model's"


class SessionSync:
    """Whatever writes to the session changes this object only once the session has accepted."""

    def __init__(
        self,
        optimizer: Optimizer,
        kind: type[Optimizer],
        session: Session,
        ranks: Alone,
        model: torch.nn.Module | None,
    ) -> None:
        self.kind = kind
        self.session = session
        self.ranks = ranks
        self.model = model
        self.version = 0
        self.steps = 0
        self.id = ""  # It tells the session from another of the same name and version.
        self.unclaimed: set[str] = set()  # The session's other tensors: an earlier run added their groups.
        self.dropped: _state.State = defaultdict(dict)  # torch keeps a parameter's state for its return.
        self.outdated = _adapters.Outdated()
        self.displaced: Displaced | None = None
        self.weights = Weights(optimizer.param_groups, model=model)
        self.buffers = Buffers(model)
        self.hyperparameters = Hyperparameters(kind, optimizer, self.weights.names)

    def note_counters(self, counters: Mapping[str, Any]) -> None:
        self.version = counters["version"]
        self.steps = counters["step"]
        self.id = counters.get("id", self.id)

    def note_status(self, status: Mapping[str, Any]) -> None:
        self.hyperparameters.note_stored(status["settings"])
        self.unclaimed = status["tensors"].keys() - self.weights.parameters.keys() - set(self.buffers.names)
        self.note_counters(status)

    def own_status(self) -> dict[str, Any]:
        """The status, provided that nobody else has written."""
        status = self.ranks.on_leader(self.session.status)
        if (status["id"], status["version"]) != (self.id, self.version):
            with self.explaining_stale():
                raise Stale("", version=status["version"])
        return status

    def usable_status(self) -> dict[str, Any]:
        """The status, whoever wrote last, provided that the session can run this optimizer."""
        status = self.ranks.on_leader(self.session.status)
        _adapters.require_unfederated(status)
        _adapters.require_tensors(status, shapes_of(self.weights.parameters))
        self.hyperparameters.note_stored(status["settings"])
        return status

    def explaining_stale(self) -> AbstractContextManager[None]:
        return _adapters.sole_writer(self.session, self.version, _REMEDY)

    def checkpoint(self) -> Tensor:
        checkpoint = self.session.checkpoint()
        # The id is read afterwards. An id is never used twice, so it then vouches for the checkpoint too.
        status = self.session.status()
        if status["id"] != self.id:
            with self.explaining_stale():
                raise Stale("", version=status["version"])
        return checkpoint

    def state_in(self, checkpoint: Tensor) -> _state.State:
        return _state.read(checkpoint, self.kind, self.weights.parameters) | self.dropped

    def store(self, arrays: Mapping[str, Tensor], **options: Any) -> None:
        with self.explaining_stale():
            self.outdated.refuse(arrays, self.version)
            self.version = self.ranks.on_leader(
                lambda: self.session.set_parameters(arrays, base_version=self.version, **options)
            )
