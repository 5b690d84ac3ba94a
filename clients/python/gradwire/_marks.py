"""A mark is a label that moves with a run. It holds all that the script needs to go on from its version."""

import random
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gradwire.client import Session
from gradwire.dtypes import Tensor
from gradwire.errors import Conflict, Invalid, NotFound

LABEL = "mark"
BEFORE_RESUME = "before-resume"


@dataclass
class Mark:
    """`states` has a packed state for each rank. With none, the run goes on from the session as it is."""

    iterations: int
    version: int
    step: int
    states: Sequence[Tensor] = field(default_factory=list)


def write(session: Session, session_id: str, mark: Mark, label: str | None = None) -> None:
    """With `label`, the mark also stays under that name, and the run can be rewound to it."""
    if label == LABEL:
        raise Invalid(f"{LABEL!r} is the label that every mark moves; choose another")
    extra = {LABEL: {"iterations": mark.iterations, "step": mark.step}}
    tensors = {str(rank): state for rank, state in enumerate(mark.states)}
    for name in filter(None, (label, LABEL)):
        session.keep(name, version=mark.version, extra=extra, tensors=tensors, session_id=session_id)


def find(session: Session) -> Mark:
    """The mark that a run goes on from. A rewind by the owner voids the latest, and may lead to another."""
    status = session.status()
    mark = _read(session, LABEL)
    rewind = status["last_rewind"]
    if mark and rewind and rewind["version"] > mark.version and rewind["rewound_to"] != mark.version:
        labels = [
            each["label"] for each in session.versions()["labels"] if each["version"] == rewind["rewound_to"]
        ]
        mark = next(filter(None, (_read(session, label) for label in labels)), None)
    return mark or Mark(status["step"], status["version"], status["step"])


def _read(session: Session, name: str) -> Mark | None:
    with suppress(NotFound):
        label = session.label(name)
        if facts := label.extra.get(LABEL):
            states = [label.tensors[str(rank)] for rank in range(len(label.tensors))]
            return Mark(facts["iterations"], label.version, facts["step"], states)
    return None


def go_back_to(session: Session, mark: Mark) -> bool:
    """Undoes the steps since the mark, and says whether there were any."""
    status = session.status()
    if status["step"] == mark.step:
        return False
    session.keep(BEFORE_RESUME, session_id=status["id"])
    session.rewind(mark.version, base_version=status["version"], session_id=status["id"])
    return True


def require_ranks(mark: Mark, count: int) -> None:
    if len(mark.states) != count:
        raise Conflict(
            f"the run was marked by {len(mark.states)} process(es), and now has {count}, so it cannot go on "
            f"exactly. To go on from its last step all the same, delete the label {LABEL!r}"
        )


def warn_of_no_mark(session: Session, mark: Mark) -> None:
    if mark.step:
        warnings.warn(
            f"session {session.name!r} has no mark for its present weights, so it goes on from step "
            f"{mark.step} with the random generators and all that is tracked as the script has set them up",
            stacklevel=4,
        )


def generators() -> dict[str, Any]:
    """The state of Python's and NumPy's global generators."""
    kind, words, gauss = random.getstate()
    return {"python": (kind, np.array(words, np.uint32), gauss), "numpy": np.random.get_state(legacy=False)}


def set_generators(states: Mapping[str, Any]) -> None:
    kind, words, gauss = states["python"]
    random.setstate((kind, tuple(words.tolist()), gauss))
    np.random.set_state(states["numpy"])
