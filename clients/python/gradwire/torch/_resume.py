"""Resuming beside a script's own checkpoint.

Resuming puts the session's weights into the model. If the script then loads an earlier state into the
optimizer, the model must go back to the weights that the script had loaded.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from gradwire.dtypes import Tensor
from gradwire.errors import Conflict
from gradwire.torch._arrays import checksum, to_array
from gradwire.torch._buffers import Buffers
from gradwire.torch._extras import Extras
from gradwire.torch._weights import Weights


class Displaced:
    """The weights that the model had before it was resumed. They are kept until the first step."""

    def __init__(self) -> None:
        self._before: dict[str, Tensor] = {}
        self._pulled: dict[str, tuple[int, int]] = {}  # The checksum, and torch's count of writes.
        self._awaited: list[str] = []  # Weights that a loaded state belongs with, and the model lacks.
        self._awaited_steps = 0

    @contextmanager
    def pulling(self, weights: Weights, names: Collection[str]) -> Iterator[None]:
        """Around the code that puts the session's values into these weights."""
        arrays = weights.arrays()
        self._before |= {name: arrays[name].copy() for name in names}
        yield
        self._pulled |= _marks(weights, names)

    def put_back(self, weights: Weights, buffers: Buffers, extras: Extras | None) -> None:
        """Call it when another state has been loaded. Weights that the script has loaded since stay."""
        chosen = self._still_as_pulled(weights, weights.parameters)
        self._awaited = []
        if extras:
            saved = dict(zip(weights.parameters, extras.checksums, strict=True))
            outdated = [name for name in chosen if self._pulled[name][0] != saved[name]]
            chosen = [name for name in outdated if checksum(self._before[name]) == saved[name]]
            self._awaited = sorted(set(outdated) - set(chosen))
            self._awaited_steps = extras.steps
        weights.edit({name: self._before[name] for name in chosen})
        if chosen:
            buffers.put_back()

    def _still_as_pulled(self, weights: Weights, names: Collection[str]) -> list[str]:
        marks = _marks(weights, [name for name in names if name in weights.parameters])
        return [name for name, mark in marks.items() if mark == self._pulled.get(name)]

    def require_model(self, weights: Weights) -> None:
        """Refuses to go on from a checkpoint's state with the session's later weights."""
        if self._still_as_pulled(weights, self._awaited):
            raise Conflict(
                f"the optimizer has loaded its state from step {self._awaited_steps}, but the model has the "
                "weights that the session was resumed with. Load the model from the same checkpoint, or "
                "call optimizer.push() to go on with these weights"
            )


def _marks(weights: Weights, names: Collection[str]) -> dict[str, tuple[int, int]]:
    parameters = weights.parameters
    return {name: (checksum(to_array(parameters[name])), parameters[name]._version) for name in names}
