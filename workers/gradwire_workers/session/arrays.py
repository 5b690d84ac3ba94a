"""The arrays that a write works on: the session's own, and those that the request brought."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from gradwire import codec
from gradwire.dtypes import BY_CODE, DType, Tensor
from gradwire_workers.backends import Array, Backend, Update
from gradwire_workers.session.state import Session
from gradwire_workers.session.strip import Strip

ByField = dict[str, dict[str, Tensor]]
Layouts = dict[str, dict[str, tuple[DType, tuple[int, ...]]]]
# Kernel work that an effect leaves to the caller, so that many sessions can share a launch.
Pending = list[tuple[str, Update]]

_KEPT_AS_THEY_ARE = ("round", "held", "past", "past_rows", "labels")  # Only the server writes these.
FIELDS = ("parameters", "state", *_KEPT_AS_THEY_ARE)  # all that a session's arrays may have
MODEL = ("parameters", "state")  # what a checkpoint or a kept version has


def state_name(slot: str, tensor: str) -> str:
    return f"{slot}/{tensor}"


class Arrays:
    """A session's arrays on the device, by field and name.

    `parameters` holds the masters and buffers, and `state` each slot of each tensor.
    """

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._fields: defaultdict[str, dict[str, Array]] = defaultdict(dict)
        self._strip: Strip | None = None

    def __getitem__(self, field: str) -> dict[str, Array]:
        return self._fields[field]

    def __iter__(self) -> Iterator[str]:
        return (field for field, arrays in self._fields.items() if arrays)

    def strip_for(self, session: Session, inputs: Inputs) -> Strip | None:
        """The session's strip, if the inputs are gradients in its layout."""
        table = inputs.strip_table
        return self._strip if table and self._strip and self._strip.fits(session, table) else None

    def make_strip(self, session: Session, inputs: Inputs) -> Strip | None:
        """The strip for gradients that have passed every check, if they can have one."""
        table = inputs.strip_table
        if not table:
            return None
        if not self.strip_for(session, inputs):
            names = list(inputs["gradients"])
            if not Strip.can_hold(session, names):
                return None
            self.drop_strip()
            self._strip = Strip(self.backend, session, table, names)
        return self._strip

    def drop_strip(self) -> None:
        if self._strip:
            self._strip.dissolve()
        self._strip = None

    def export(
        self,
        fields: codec.Fields,
        chosen: Mapping[str, Mapping[str, Array]],
        dtypes: Mapping[str, DType] | None = None,
        on_host: Mapping[str, Tensor] | None = None,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """A body with copies of the `chosen` arrays and of those `on_host`, and views of those copies.

        `dtypes` are for the parameters that are not to keep their own.
        """
        flat = {
            name if field == "parameters" else codec.tagged(field, name): array
            for field, arrays in chosen.items()
            for name, array in arrays.items()
        }
        on_host = on_host or {}
        layout = codec.Layout.of({**flat, **on_host})
        if dtypes:
            layout = layout._replace(dtypes=tuple(map(dtypes.get, layout.names, layout.dtypes, strict=True)))
        body, views = codec.allocate(fields, layout, as_model=True)
        for name, tensor in on_host.items():
            views[name][...] = tensor
        self.backend.download(list(flat.values()), [views[name] for name in flat])
        return body, views


class Inputs:
    """A body's tensors by field. Deciding and applying share one upload of them to the device."""

    def __init__(self, backend: Backend, tensors: ByField, source: Tensor | None = None) -> None:
        self.backend = backend
        self.source = source  # the body that they came in
        self.tensors = tensors
        self.views: codec.Views | None = None  # that body's tensors, if it is a request's
        self.altered = False  # if so, the log needs these tensors rather than the body that they came in
        self._uploaded: dict[str, dict[str, Array]] = {}
        self._rows: dict[str, Tensor] = {}
        self._body: Tensor | None = None
        self._joined_gradients: Array | None = None

    @classmethod
    def allocate(cls, backend: Backend, layouts: Layouts) -> Inputs:
        """Tensors for the caller to fill. They lie in one body, so that logging them copies nothing."""
        flat = {codec.tagged(f, name): slot for f, layout in layouts.items() for name, slot in layout.items()}
        dtypes = tuple(dtype for dtype, _ in flat.values())
        shapes = tuple(shape for _, shape in flat.values())
        body, views = codec.allocate({}, codec.Layout(tuple(flat), dtypes, shapes))
        inputs = cls(backend, codec.by_field(views, "parameters"))
        inputs._body = body
        return inputs

    @classmethod
    def copied(cls, arrays: Arrays, fields: Iterable[str]) -> Inputs:
        """Copies of whole fields of a session's arrays, in one body."""
        body, views = arrays.export({}, {field: arrays[field] for field in fields})
        inputs = cls(arrays.backend, codec.by_field(views, "parameters"))
        inputs._body = body
        return inputs

    def __getitem__(self, field: str) -> dict[str, Tensor]:
        return self.tensors.get(field, {})

    def pack(self) -> Tensor:
        if self._body is not None:
            return self._body
        fields = self.tensors.items()
        return codec.pack({}, {codec.tagged(f, name): t for f, given in fields for name, t in given.items()})

    def on_device(self, field: str, session: Session) -> dict[str, Array]:
        """All of a field in its masters' dtypes, with a sparse gradient's rows summed and sorted."""
        if field not in self._uploaded:
            given = self[field]
            rows = self["rows"]
            if field == "gradients" and rows:
                given = given | {name: self._coalesce(name, session.tensors[name].master) for name in rows}
            uploaded = self.backend.upload(list(given.values()), self._dtypes(field, session))
            self._uploaded[field] = dict(zip(given, uploaded, strict=True))
        return self._uploaded[field]

    @property
    def strip_table(self) -> codec.Table | None:
        """The body's table, if it is a strip of gradients and nothing else."""
        views = self.views
        if views and views.table.is_strip and not self.altered and self.tensors.keys() == {"gradients"}:
            return views.table
        return None

    def strip_on_device(self, strip: Strip) -> Array:
        """All the gradients of a strip as one array, in their masters' dtype."""
        if self._joined_gradients is None:
            assert self.views
            given = self.views.data.view(self.views.table.places[0][2])
            (self._joined_gradients,) = self.backend.upload([given], [strip.info.master])
        return self._joined_gradients

    def rows(self, name: str) -> Tensor | None:
        """The distinct rows that the request names of a tensor, in order; None if it is dense."""
        if name not in self._rows and name in self["rows"]:
            self._rows[name] = np.unique(self["rows"][name].astype(np.int64))
        return self._rows.get(name)

    def _dtypes(self, field: str, session: Session) -> list[DType]:
        given = self[field]
        infos = session.tensors
        if field == "state":
            return [infos[name.partition("/")[2]].master for name in given]
        if field in _KEPT_AS_THEY_ARE:
            return [tensor.dtype for tensor in given.values()]
        quantized = () if field == "scales" else self["scales"]
        return [BY_CODE["I8"] if name in quantized else infos[name].master for name in given]

    def _coalesce(self, name: str, dtype: DType) -> Tensor:
        indices = self["rows"][name].reshape(-1).astype(np.int64)
        self._rows[name], first, places = np.unique(indices, return_index=True, return_inverse=True)
        with np.errstate(all="ignore"):  # overflow is found and reported with the norm
            gradient = self["gradients"][name].astype(dtype, copy=False)
            summed: Tensor = gradient[first]
            repeats = np.ones(len(indices), bool)
            repeats[first] = False
            np.add.at(summed, places[repeats], gradient[repeats])
        return summed
