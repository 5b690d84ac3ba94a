"""A session as one script's optimizer, in NumPy arrays. The JAX, optax and Keras adapters stand on it."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from gradwire import _adapters, _marks, _trees
from gradwire._marks import Mark
from gradwire.client import Client
from gradwire.dtypes import Tensor
from gradwire.errors import Invalid
from gradwire.parameters import Parameters

_REMEDY = "parameters() gives the session's present ones, from which steps go on"


class Stepper:
    """`first` gives the parameters of a new session. Call `pull` before any step."""

    def __init__(
        self,
        name: str,
        first: Callable[[], Mapping[str, Tensor]],
        *,
        optimizer: Mapping[str, Any] | str,
        client: Client | None,
        if_exists: _adapters.IfExists,
        settings: Mapping[str, Any],
    ) -> None:
        _adapters.check_arguments(client, settings)
        optimizer = {"name": optimizer} if isinstance(optimizer, str) else optimizer
        if not isinstance(optimizer, Mapping):
            raise Invalid(
                f'optimizer is a mapping such as {{"name": "adam"}}, not a {type(optimizer).__name__}'
            )
        client = client or _adapters.default_client(self)
        self.session = client.session(name)
        self.is_resumed = bool(_adapters.resumable(self.session, if_exists, str(optimizer.get("name"))))
        if self.is_resumed:
            client.create(name, optimizer=optimizer, if_exists="keep", **settings)  # refuses other settings
        else:
            choice = _adapters.when_taken(if_exists)
            client.create(name, optimizer=optimizer, parameters=first(), if_exists=choice, **settings)
        self.steps = 0
        self.unoptimized: set[str] = set()
        self._id = ""
        self._version = 0
        self._names: list[str] = []
        self._outdated = _adapters.Outdated()
        self._latest: Mark | None = None

    def pull(self, shapes: Mapping[str, tuple[int, ...]]) -> Parameters:
        status = self.session.status()
        _adapters.require_tensors(status, shapes)
        _adapters.require_unfederated(status)
        self._names = list(shapes)
        reply = self.session.read(self._names)
        self._id = status["id"]
        self.unoptimized = {
            name for name, info in status["tensors"].items() if info["buffer"] or info["frozen"]
        }
        self._outdated.clear()
        return self._noted(reply)

    def step(self, gradients: Mapping[str, Any], edits: Mapping[str, Any], **fields: Any) -> Parameters:
        with _adapters.sole_writer(self.session, self._version, _REMEDY):
            self._outdated.refuse(edits, self._version)
            reply = self.session.step(
                gradients, parameters=edits, base_version=self._version, session_id=self._id, **fields
            )
        self._outdated.note_step(self._version, reply, self._names)
        return self._noted(reply)

    def push(self, edits: Mapping[str, Any]) -> None:
        if edits:
            with _adapters.sole_writer(self.session, self._version, _REMEDY):
                self._outdated.refuse(edits, self._version)
                self._version = self.session.set_parameters(edits, base_version=self._version)

    def _noted(self, reply: Parameters) -> Parameters:
        self._version = reply.version
        self.steps = reply.info["step"]
        return reply

    @cached_property
    def _found(self) -> Mark:
        return _marks.find(self.session)

    @property
    def iterations(self) -> int:
        return (self._latest or self._found).iterations

    def marked_state(self, foreign: _trees.Foreign) -> Any | None:
        """What the mark that the run is to go on from holds, if it has one."""
        if self._latest:
            raise Invalid("track is called once, before any mark")
        if not self._found.states:
            _marks.warn_of_no_mark(self.session, self._found)
            return None
        _marks.require_ranks(self._found, 1)
        return _trees.unpack(self._found.states[0], foreign)

    def go_back_to_mark(self) -> None:
        _marks.go_back_to(self.session, self._found)

    def mark(self, state: Any, foreign: _trees.Foreign, iterations: int, label: str | None = None) -> None:
        mark = Mark(iterations, self._version, self.steps, [_trees.pack(state, foreign)])
        _marks.write(self.session, self._id, mark, label)
        self._latest = mark
