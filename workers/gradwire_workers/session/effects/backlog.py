"""Tells a delay-tolerant rule which gradients a stale step did not see.

`past` holds each recent step's `gradient_sum` from just before it, as VERSION/NAME. For a sparse step it
holds only the rows that moved, and `past_rows` their indices.
"""

import msgspec

from gradwire_workers.backends import Array
from gradwire_workers.session.arrays import Arrays, Inputs, Pending, state_name
from gradwire_workers.session.state import Session


class Recall(msgspec.Struct, tag="recall"):
    """Comes before the step from `version`. It fills each `backlog`, and keeps `depth` versions of sums."""

    names: list[str]
    version: int
    staleness: int
    depth: int

    def apply(self, session: Session, arrays: Arrays, inputs: Inputs) -> Pending:
        state = arrays["state"]
        xp = arrays.backend.xp
        for name in self.names:
            info = session.tensors[name]
            indices = inputs.rows(name)
            rows = None if indices is None else xp.asarray(indices)
            for slot in ("gradient_sum", "backlog"):
                if state_name(slot, name) not in state:
                    state[state_name(slot, name)] = arrays.backend.full(info.shape, 0.0, info.master)
            total = state[state_name("gradient_sum", name)]
            if self.staleness:
                where = ... if rows is None else rows
                seen = self._seen(arrays, name, total, rows)
                state[state_name("backlog", name)][where] = total[where] - seen
            if self.depth and (rows is None or rows.size):
                key = state_name(str(self.version), name)
                arrays["past"][key] = _copy(total, rows)
                if rows is not None:
                    arrays["past_rows"][key] = rows
        for key in [key for key in arrays["past"] if int(key.partition("/")[0]) <= self.version - self.depth]:
            del arrays["past"][key]
            arrays["past_rows"].pop(key, None)
        return []

    def _seen(self, arrays: Arrays, name: str, total: Array, rows: Array | None) -> Array:
        """These rows of `total` as they were at the step's base, found by undoing the steps since."""
        sparse = []
        for version in range(self.version - self.staleness, self.version):
            key = state_name(str(version), name)
            if key in arrays["past_rows"]:
                sparse.append((arrays["past_rows"][key], arrays["past"][key]))
            elif key in arrays["past"]:
                total = arrays["past"][key]
                break
        seen = _copy(total, rows)
        for moved, before in reversed(sparse):
            if rows is None:
                seen[moved] = before
            else:
                places = arrays.backend.xp.searchsorted(moved, rows).clip(0, moved.size - 1)
                shared = moved[places] == rows
                seen[shared] = before[places[shared]]
        return seen


def _copy(array: Array, rows: Array | None) -> Array:
    return array.copy() if rows is None else array.take(rows, axis=0)
