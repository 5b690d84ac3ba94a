"""The JSON header of a safetensors body. A model's table of tensors repeats, so it is cached."""

import json
import math
import re
from collections.abc import Mapping
from functools import lru_cache
from itertools import pairwise
from typing import Annotated, Any, NamedTuple, Self

import msgspec

from gradwire import dtypes
from gradwire._json import plain, read_json, refuse_repeats
from gradwire.dtypes import MOST_DIMENSIONS, DType
from gradwire.errors import Invalid, Unreadable

type Fields = dict[str, Any]
type Shape = tuple[int, ...]
type Place = tuple[str, Shape, DType, int]  # a tensor's name, shape, dtype and offset

MEDIA_TYPE = "application/vnd.safetensors"

_METADATA = "__metadata__"
_LEAD = b'{"__metadata__":{"gradwire":'
_FORMAT = b',"format":"pt"'
_BAD_JSON = (ValueError, msgspec.DecodeError, RecursionError)
# These bound the caches' memory.
_CACHED_TABLES = 16
_CACHED_TENSORS = 8192
_CACHED_BYTES = 1 << 20

# A strip has at least so many tensors, and at most so many bytes in the mean and in all.
_STRIP_TENSORS = 8
_STRIP_MEAN_BYTES = 32 << 10
_STRIP_BYTES = 64 << 20

_leading_fields = re.compile(re.escape(_LEAD) + rb'("(?:[^"\\]++|\\.)*+")').match
_has_long_digits = re.compile(r"[-\s:,\[]\d{19}").search

_Size = Annotated[int, msgspec.Meta(ge=0)]


class _Slot(msgspec.Struct, gc=False):
    dtype: str
    shape: tuple[_Size, ...]
    data_offsets: tuple[_Size, _Size]


class Table(NamedTuple):
    """Where a body's tensors lie, and the size of all their data.

    A strip is many small tensors of one dtype that lie in the order of `places`. They can be handled as one.
    """

    places: list[Place]
    size: int
    is_strip: bool


def _table(places: list[Place], size: int) -> Table:
    is_small = len(places) >= _STRIP_TENSORS and size <= min(len(places) * _STRIP_MEAN_BYTES, _STRIP_BYTES)
    is_strip = is_small and all(a[2] == b[2] and a[3] <= b[3] for a, b in pairwise(places))
    return Table(places, size, is_strip)


_read_entries = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_read_slot = msgspec.json.Decoder(_Slot).decode
_read_metadata = msgspec.json.Decoder(dict[str, str] | None).decode
_read_text = msgspec.json.Decoder(str).decode


class Layout(NamedTuple):
    """Tensors by columns, which take far less time to gather and to look up than a row for each."""

    names: tuple[str, ...]
    dtypes: tuple[DType, ...]
    shapes: tuple[Shape, ...]

    @classmethod
    def of(cls, arrays: Mapping[str, Any]) -> Self:
        """The layout of anything that has a `dtype` and a `shape`."""
        values = arrays.values()
        return cls(tuple(arrays), tuple([a.dtype for a in values]), tuple([a.shape for a in values]))


def write(fields: Mapping[str, Any], layout: Layout, as_model: bool = False) -> tuple[bytes, Table]:
    """The header with its length in front, and the table in the order of the data.

    `as_model` adds the format that Transformers looks for in a model's file.
    """
    lay_out = _lay_out if len(layout.names) <= _CACHED_TENSORS else _lay_out.__wrapped__
    rest, table = lay_out(layout)
    text = b"".join(
        (_LEAD, msgspec.json.encode(msgspec.json.encode(fields).decode()), _FORMAT if as_model else b"", rest)
    )
    padding = -(len(text) + 8) % 64
    return b"".join(((len(text) + padding).to_bytes(8, "little"), text, b" " * padding)), table


def read(header: bytes) -> tuple[Fields, Table]:
    # The fields change from step to step, so they are cut out of the header before it is looked up.
    if lead := _leading_fields(header):
        header = b"".join((_LEAD, b'""', header[lead.end() :].rstrip(b" ")))
    text, table = (_read_table if len(header) <= _CACHED_BYTES else _read_table.__wrapped__)(header)
    where = f"{_METADATA}.gradwire"
    try:
        text = _read_text(lead[1]) if lead else text
        fields = read_json(text)
        if not isinstance(fields, dict):
            raise ValueError("it is not a JSON object")
        if _has_long_digits(text):
            fields = plain(json.loads(text, parse_int=_within_64_bits))
        # A repeated name would leave more colons than fields. Only then is the slow search needed.
        if text.count(":") != len(fields):
            refuse_repeats(where, text)
    except _BAD_JSON as error:
        raise _unreadable(where, error) from None
    return fields, table


@lru_cache(_CACHED_TABLES)
def _lay_out(layout: Layout) -> tuple[bytes, Table]:
    """What follows the fields in the header, and the table."""
    slots: dict[str, _Slot | None] = dict.fromkeys(layout.names)
    if _METADATA in slots:
        raise Invalid(f"{_METADATA!r} cannot be a tensor's name")
    places = []
    end = 0
    # The header keeps the caller's order; the data puts wide types first, which aligns every tensor.
    for name, dtype, shape in sorted(zip(*layout, strict=True), key=lambda row: -row[1].itemsize):
        start = end
        end = end + math.prod(shape) * dtype.itemsize
        places.append((name, shape, dtype, start))
        code = dtypes.CODES[dtype]
        slots[name] = _Slot(
            code, (*shape[:-1], 2 * math.prod(shape[-1:])) if code == "F4" else shape, (start, end)
        )
    return (b"}," if slots else b"}") + msgspec.json.encode(slots)[1:], _table(places, end)


@lru_cache(_CACHED_TABLES)
def _read_table(header: bytes) -> tuple[str, Table]:
    """The fields as text, and the table in the order of the header."""
    where = "header"
    try:
        entries = _read_entries(header)
        where = _METADATA
        names = len(entries)
        metadata = _read_metadata(entries.pop(_METADATA, b"null")) or {}
        slots = {}
        for where, entry in entries.items():
            slots[where] = _read_slot(entry)
        where = "header"
        if header.count(b":") != names + 3 * len(slots) + len(metadata):
            refuse_repeats("the safetensors header", header)
    except _BAD_JSON as error:
        raise _unreadable(where, error) from None
    for slot in slots.values():
        # The header counts values, and an element is a byte that holds two.
        if slot.dtype == "F4" and slot.shape and not slot.shape[-1] % 2:
            slot.shape = (*slot.shape[:-1], slot.shape[-1] // 2)
    places = [(name, slot.shape, _dtype(name, slot), slot.data_offsets[0]) for name, slot in slots.items()]
    end = 0
    for first, last in sorted(slot.data_offsets for slot in slots.values()):
        if first != end:
            raise Unreadable(f"the safetensors data has a gap or an overlap at byte {min(first, end)}")
        end = last
    return metadata.get("gradwire", "{}"), _table(places, end)


def _dtype(name: str, slot: _Slot) -> DType:
    """The slot's dtype, once that and its shape are known to fill its bytes."""
    dtype = dtypes.BY_CODE.get(slot.dtype)
    size = slot.data_offsets[1] - slot.data_offsets[0]
    if dtype is None:
        raise Invalid(
            f"tensor {name[:120]!r} has dtype {slot.dtype[:20]!r}; use one of {', '.join(dtypes.BY_CODE)}"
        )
    if len(slot.shape) <= MOST_DIMENSIONS:
        # NumPy refuses an empty tensor too, if its other lengths overflow.
        span = math.prod(filter(None, slot.shape)) * dtype.itemsize
        if span < 2**63 and size == (span if all(slot.shape) else 0):
            return dtype
    raise Unreadable(
        f"tensor {name[:120]!r} has {size} bytes, which is not {slot.dtype} of shape "
        f"{list(slot.shape[:MOST_DIMENSIONS])}"
    )


def _within_64_bits(digits: str) -> int | float:
    """JavaScript prints 1e20 as an integer, which neither the log nor a reply could hold as one."""
    if len(digits) > 300:
        raise ValueError("a number is too large")
    return int(digits) if -(2**63) <= int(digits) < 2**64 else float(digits)


def _unreadable(where: str, error: Exception) -> Unreadable:
    return Unreadable(f"cannot read {where[:120]!r} of the safetensors file: {error}")
