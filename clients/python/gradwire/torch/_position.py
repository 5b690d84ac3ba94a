"""Where a run stands in its data. A resumed run gets there by drawing the epoch's earlier batches again.

That works for any loader whose randomness comes from the global generators or from its own, in workers too.
"""

import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from gradwire.torch import _tracked


class Position:
    """`track` takes it. `before_batch` is called ahead of each batch that is really used."""

    def __init__(self, before_batch: Callable[[], None] = lambda: None) -> None:
        self.epoch = 0
        self.taken = 0
        self.prefetched = 0  # How many of those taken the trainer has not used yet.
        self._before_batch = before_batch
        self._own: list[torch.Generator] = []
        self._at_start: dict[str, Any] = {}
        # A loader that looks ahead has drawn its next batch amid training. These are the generators then.
        self._at_latest: deque[dict[str, Any]] = deque(maxlen=2)
        self._loaded: Mapping[str, Any] | None = None

    def state_dict(self) -> Mapping[str, Any]:
        if self._loaded:
            return self._loaded
        return {
            "epoch": self.epoch,
            "taken": self.taken,
            "prefetched": self.prefetched,
            "at_start": self._at_start,
            "at_latest": list(self._at_latest),
            "own": [generator.get_state() for generator in self._own],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._loaded = state
        self.epoch = state["epoch"]
        self.taken = state["taken"]

    def batches(self, loader: Any, epoch: int) -> Iterator[Any]:
        self._own = _own_generators(loader)
        loaded = self._loaded
        self._loaded = None
        if loaded:
            _warn_if_inexact(loader)
            self._set_own(loaded["own"])
        if loaded and loaded["epoch"] == epoch and loaded["taken"]:
            iterator, unused = self._replay(loader, loaded)
            yield from unused
        else:
            self.epoch = epoch
            self.taken = 0
            self._at_latest.clear()
            self._before_batch()
            self._at_start = self._generators()
            iterator = iter(loader)
        while True:
            self._before_batch()
            self._at_latest.append(_tracked.generators())
            try:
                batch = next(iterator)
            except StopIteration:
                return
            self.taken += 1
            yield batch

    def _replay(self, loader: Any, loaded: Mapping[str, Any]) -> tuple[Iterator[Any], deque[Any]]:
        """The loader after the batches that were taken, and those of them that were not used."""
        now = _tracked.generators()
        self._at_start = loaded["at_start"]
        self._at_latest.extend(loaded["at_latest"])
        _tracked.set_generators(self._at_start)
        self._set_own(self._at_start["own"])
        iterator = iter(loader)
        unused: deque[Any] = deque(maxlen=loaded["prefetched"])
        for left in range(self.taken, 0, -1):
            if left <= len(self._at_latest):
                _tracked.set_generators(self._at_latest[-left])
            unused.append(next(iterator))
        _tracked.set_generators(now)
        return iterator, unused

    def _generators(self) -> dict[str, Any]:
        return _tracked.generators() | {"own": [generator.get_state() for generator in self._own]}

    def _set_own(self, states: list[torch.Tensor]) -> None:
        for generator, state in zip(self._own, states, strict=False):
            generator.set_state(state)


class Positioned:
    """A loader whose batches come through a `Position`. `epoch` tells which one is being trained."""

    def __init__(self, loader: Any, position: Position, epoch: Callable[[], int]) -> None:
        self._loader = loader
        self._position = position
        self._epoch = epoch

    def __iter__(self) -> Iterator[Any]:
        yield from self._position.batches(self._loader, self._epoch())

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        if name in ("state_dict", "load_state_dict"):  # The trainer must not restore the position too.
            raise AttributeError(name)
        if name == "_loader":  # A copy is asked for attributes before it has any.
            raise AttributeError(name)
        return getattr(self._loader, name)


def _own_generators(loader: Any) -> list[torch.Generator]:
    sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
    found = (
        getattr(holder, "generator", None) for holder in (loader, getattr(loader, "sampler", None), sampler)
    )
    return list({id(each): each for each in found if isinstance(each, torch.Generator)}.values())


def _warn_if_inexact(loader: Any) -> None:
    if getattr(loader, "persistent_workers", False) or not getattr(loader, "in_order", True):
        warnings.warn(
            "with persistent or unordered workers, a resumed run draws other random numbers and batches than "
            "an unbroken one",
            stacklevel=2,
        )
