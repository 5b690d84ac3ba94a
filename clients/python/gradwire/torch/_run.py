"""`track` and `mark`: which iteration of a script a session stands at."""

import warnings
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from torch.optim import Optimizer

from gradwire import _marks
from gradwire._marks import Mark
from gradwire.errors import Invalid
from gradwire.torch import _steps, _tracked
from gradwire.torch._sync import SessionSync


class Run:
    """Each method is collective."""

    def __init__(self, sync: SessionSync) -> None:
        self._sync = sync
        self._objects: Mapping[str, Any] | None = None
        self._latest: Mark | None = None

    @cached_property
    def found(self) -> Mark:
        """The mark that the session had when this process first looked."""
        return self._sync.ranks.on_leader(lambda: _marks.find(self._sync.session))

    @property
    def iterations(self) -> int:
        return (self._latest or self.found).iterations

    def track(self, optimizer: Optimizer, objects: Mapping[str, Any]) -> None:
        sync = self._sync
        if self._latest:
            raise Invalid("track is called once, with all the objects, and before any mark")
        _tracked.capture(optimizer, sync, objects, False)  # An object that cannot be kept is refused now.
        self._objects = objects
        mark = self.found
        if mark.states:
            _marks.require_ranks(mark, sync.ranks.count)
            state = _tracked.opened(mark.states[sync.ranks.own], optimizer)
            sync.ranks.on_leader(lambda: _marks.go_back_to(sync.session, mark))
            _steps.pull(sync)
            _tracked.restore(state, optimizer, sync, objects)
        else:
            _marks.warn_of_no_mark(sync.session, mark)
        self._write(optimizer, mark.iterations, None)

    def mark(self, optimizer: Optimizer, label: str | None) -> None:
        iterations = self.iterations + 1
        if self._latest is None and self._objects is None:
            if self.found.states:
                warnings.warn("without track(), this run has not gone on exactly from its mark", stacklevel=3)
            else:
                iterations = 1
        self._write(optimizer, iterations, label)

    def _write(self, optimizer: Optimizer, iterations: int, label: str | None) -> None:
        sync = self._sync
        _steps.push(
            sync, optimizer, overwrite=False, with_buffers=False
        )  # The mark holds those, at less cost.
        # With no step since the last mark, the gradients are still being accumulated.
        is_accumulating = self._latest is None or self._latest.step == sync.steps
        state = _tracked.capture(optimizer, sync, self._objects or {}, is_accumulating)
        mark = Mark(iterations, sync.version, sync.steps, sync.ranks.gather(state))
        sync.ranks.on_leader(lambda: _marks.write(sync.session, sync.id, mark, label))
        self._latest = mark
