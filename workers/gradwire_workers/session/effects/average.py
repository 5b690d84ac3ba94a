"""The running average of the weights, which is one more slot of each tensor's state."""

import msgspec

from gradwire_workers.backends import Update
from gradwire_workers.session.arrays import Arrays, Inputs, Pending, state_name
from gradwire_workers.session.state import Session

_SLOT = "ema-weights"  # No rule's slot has a hyphen.


def average_name(tensor: str) -> str:
    return state_name(_SLOT, tensor)


def attach(update: Update, arrays: Arrays, name: str, share: float) -> None:
    """Has the update move the tensor's average too. A new average starts at the update's result."""
    state = arrays["state"]
    key = average_name(name)
    if key not in state:
        state[key] = arrays.backend.full(update.parameter.shape, 0.0, update.parameter.dtype)
        share = 1.0
    update.average = state[key]
    update.average_share = share


class DropAverages(msgspec.Struct, tag="drop_averages"):
    def apply(self, session: Session, arrays: Arrays, inputs: Inputs) -> Pending:
        for name in session.tensors:
            arrays["state"].pop(average_name(name), None)
        arrays.drop_strip()
        return []
