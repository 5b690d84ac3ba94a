"""Steps many small tensors as one array, since Python's work on each would far outweigh its arithmetic.

The first step of a layout goes tensor by tensor, and is checked in full. The session then keeps a `Strip`
for that layout, and its arrays become views of a few long ones. The bits are the same either way.
"""

import math
from bisect import bisect_right
from itertools import accumulate
from operator import is_
from typing import NamedTuple

from gradwire import codec
from gradwire.dtypes import Tensor
from gradwire_workers.backends import Array, Backend, Update
from gradwire_workers.session.state import Session


class _Joined(NamedTuple):
    whole: Array
    stored: dict[str, Array]  # the field of the session's arrays that has the views
    keys: list[str]
    views: list[Array]


class Strip:
    """All of a session's optimized tensors, which have one dtype, in the order of their gradients' body."""

    def __init__(self, backend: Backend, session: Session, table: codec.Table, names: list[str]) -> None:
        self._backend = backend
        self._tensors = session.tensors
        self._table = table
        self._layout = codec.Layout.of({name: session.tensors[name] for name in names})
        self._joined: dict[str, _Joined] = {}
        self.names = names
        self.info = session.tensors[names[0]]
        self.sizes = tuple(map(math.prod, self._layout.shapes))
        self._bounds = [0, *accumulate(self.sizes)]

    @staticmethod
    def can_hold(session: Session, names: list[str]) -> bool:
        # With only some of the tensors, the others would keep the long arrays of earlier strips alive.
        codes = [info.code for info in session.tensors.values() if info.optimized]
        return len(codes) == len(names) and len(set(codes)) == 1

    def fits(self, session: Session, table: codec.Table) -> bool:
        return session.tensors is self._tensors and table == self._table

    def joined(self, stored: dict[str, Array], prefix: str = "") -> Array | None:
        """The array that holds `stored[prefix + name]` for each name, or None if one of those is missing."""
        known = self._joined.get(prefix)
        if known and all(map(is_, map(stored.get, known.keys), known.views, strict=True)):
            return known.whole
        keys = [prefix + name for name in self.names]
        if not all(map(stored.__contains__, keys)):
            return None
        whole = self._backend.full((self._bounds[-1],), 0, self.info.master)
        views = []
        for key, start, end in zip(keys, self._bounds, self._bounds[1:], strict=False):
            view = whole[start:end].reshape(stored[key].shape)
            view[...] = stored[key]
            views.append(view)
        stored.update(zip(keys, views, strict=True))
        self._joined[prefix] = _Joined(whole, stored, keys, views)
        return whole

    def dissolve(self) -> None:
        """Gives each tensor memory of its own again."""
        for _, stored, keys, views in self._joined.values():
            for key, view in zip(keys, views, strict=True):
                if stored.get(key) is view:
                    stored[key] = stored[key].copy()

    def export(self, fields: codec.Fields, parameters: dict[str, Array]) -> Tensor:
        """A body with a copy of these tensors' parameters."""
        body, _, data = codec.blank(fields, self._layout, as_model=True)
        self._backend.download([self.joined(parameters)], [data.view(self.info.dtype)])
        return body

    def first_not_finite(self, update: Update) -> str:
        """The tensor that made an update of the whole strip fail."""
        with self._backend.device():  # After a shared launch, the caller is not on the device.
            finite = abs(update.parameter) <= update.limit
            for array in (*update.state, update.average):
                if array is not None:
                    finite &= self._backend.xp.isfinite(array)
            first = int(finite.argmin())
        return self.names[bisect_right(self._bounds, first) - 1]


class StripUpdate(Update, kw_only=True):
    strip: Strip
