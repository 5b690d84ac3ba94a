"""What federation does to the arrays. Like the other effects, these are part of the log.

`round` holds the open round's float64 sums, and the maxima of its integer buffers. `held` holds whole
contributions, or the pulls that elastic replies were made from, as SLOT/NAME.
"""

import msgspec
import numpy as np

from gradwire.dtypes import is_float
from gradwire_workers.session import terms
from gradwire_workers.session.arrays import Arrays, Inputs, Pending, state_name
from gradwire_workers.session.state import Session


class Accumulate(msgspec.Struct, tag="accumulate"):
    """Multiplies the sums by `shrink`, then adds the contribution. `damping` spares its buffers."""

    weight: float
    damping: float
    shrink: float
    block_size: int

    def apply(self, session: Session, arrays: Arrays, inputs: Inputs) -> Pending:
        sums = arrays["round"]
        xp = arrays.backend.xp
        if self.shrink != 1:
            for name, total in sums.items():
                if is_float(session.tensors[name].dtype):
                    total *= self.shrink
        for name, term in terms.of(session, arrays, inputs, self.block_size, session.round_names):
            info = session.tensors[name]
            if is_float(info.dtype):
                if name not in sums:
                    sums[name] = xp.zeros(term.value.size, np.float64)
                term.add_to(sums[name], self.weight * (1.0 if info.buffer else self.damping))
            elif name in sums:
                xp.maximum(sums[name], term.value, out=sums[name])
            else:
                sums[name] = term.value.copy()
        return []


class KeepContribution(msgspec.Struct, tag="hold"):
    """Keeps the contribution whole, for a robust aggregator."""

    slot: str
    damping: float
    block_size: int

    def apply(self, session: Session, arrays: Arrays, inputs: Inputs) -> Pending:
        for name, term in terms.of(session, arrays, inputs, self.block_size, session.round_names):
            info = session.tensors[name]
            if info.buffer:
                held = term.value.copy()
            else:
                held = arrays.backend.xp.empty(term.value.size, info.master)
                term.store(held, self.damping)
            arrays["held"][state_name(self.slot, name)] = held
        return []


class KeepPulls(msgspec.Struct, tag="keep_pulls"):
    """Keeps what an elastic step took from the model: its gradients, and the `pulls` of buffers."""

    slot: str

    def apply(self, session: Session, arrays: Arrays, inputs: Inputs) -> Pending:
        for field in ("gradients", "pulls"):
            for name, pull in inputs.on_device(field, session).items():
                arrays["held"][state_name(self.slot, name)] = pull.copy()
        return []

    def written(self, inputs: Inputs) -> list[str]:
        return [state_name(self.slot, name) for name in (*inputs["gradients"], *inputs["pulls"])]


class Release(msgspec.Struct, tag="release"):
    """Drops the sums and whatever is held."""

    def apply(self, session: Session, arrays: Arrays, inputs: Inputs) -> Pending:
        arrays["round"].clear()
        arrays["held"].clear()
        return []
