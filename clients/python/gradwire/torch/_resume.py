"""Resuming beside a script's own checkpoint.

Resuming puts the session's weights into the model. If the script then loads an earlier state into the
optimizer, the model must go back to the weights that the script had loaded.
"""

from gradwire.errors import Conflict
from gradwire.torch._arrays import checksum
from gradwire.torch._extras import Extras
from gradwire.torch._weights import Weights


class Displaced:
    """The weights that the model had before it was resumed. They are kept until the first step."""

    def __init__(self, weights: Weights) -> None:
        self._before = {name: array.copy() for name, array in weights.arrays().items()}
        self._pulled: dict[str, tuple[int, int]] = {}  # The checksum, and torch's count of writes.
        self._awaited: Extras | None = None  # A loaded state whose weights the model has yet to get.

    def note_pull(self, weights: Weights) -> None:
        self._pulled = _marks(weights)

    def put_back(self, weights: Weights, extras: Extras | None) -> None:
        """Call it when another state has been loaded. Weights that the script has loaded since stay."""
        marks = _marks(weights)
        chosen = [name for name in marks if marks[name] == self._pulled.get(name)]
        self._awaited = None
        if extras:
            saved = dict(zip(marks, extras.checksums, strict=True))
            outdated = [name for name in chosen if marks[name][0] != saved[name]]
            chosen = [name for name in outdated if checksum(self._before[name]) == saved[name]]
            if outdated and not chosen:
                self._awaited = extras
        weights.edit({name: self._before[name] for name in chosen})

    def require_model(self, weights: Weights) -> None:
        """Refuses to go on from a checkpoint's state with the session's later weights."""
        if self._awaited and _marks(weights) == self._pulled:
            raise Conflict(
                f"the optimizer has loaded its state from step {self._awaited.steps}, but the model has the "
                "weights that the session was resumed with. Load the model from the same checkpoint, or "
                "call optimizer.push() to go on with these weights"
            )


def _marks(weights: Weights) -> dict[str, tuple[int, int]]:
    arrays = weights.arrays()
    return {name: (checksum(arrays[name]), each._version) for name, each in weights.parameters.items()}
