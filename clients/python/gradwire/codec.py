"""The binary body: a safetensors file whose `__metadata__.gradwire` holds the other fields as JSON.

The official library copies every tensor, ignores strides and lacks BF16 for NumPy, hence this codec.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from gradwire import _header, buffers, dtypes
from gradwire._header import MEDIA_TYPE as MEDIA_TYPE
from gradwire._header import Fields as Fields
from gradwire._header import Layout as Layout
from gradwire._header import Table as Table
from gradwire._json import read_json as read_json
from gradwire._json import refuse_repeats as refuse_repeats
from gradwire.dtypes import Tensor
from gradwire.errors import Invalid, Unreadable

_LOOKALIKES = {
    b"\x93NUMPY": "a .npy file",
    b"PK\x03\x04": "a zip file (torch.save or .npz)",
    **dict.fromkeys((b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"), "a pickle"),
    b"\x1f\x8b": "gzip",
}


class Views(dict[str, Tensor]):
    """The tensors of a body, with its table and the bytes that they lie in."""

    __slots__ = ("data", "table")

    def __init__(self, table: Table, data: Tensor) -> None:
        super().__init__(
            {name: np.ndarray(shape, dtype, data, at) for name, shape, dtype, at in table.places}
        )
        self.table = table
        self.data = data


def tagged(field: str, name: str) -> str:
    """The name under which a tensor of `field` travels."""
    return f"@{field}/{name}"


def by_field(tensors: Mapping[str, Tensor], default: str) -> dict[str, dict[str, Tensor]]:
    """Sorts tensors into their fields; an untagged one belongs to `default`."""
    if "@" not in "".join(tensors):
        return {default: dict(tensors)} if tensors else {}
    fields: dict[str, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        field, _, name = key[1:].partition("/") if key.startswith("@") else (default, "", key)
        if fields.setdefault(field, {}).setdefault(name, tensor) is not tensor:
            raise Invalid(f"{field} names {name[:120]!r} twice")
    return fields


def encode(fields: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> list[memoryview]:
    """The pieces of a body. They share memory with each large tensor that is little-endian and in C order."""
    layout = Layout.of(tensors)
    if not dtypes.CODES.keys() >= set(layout.dtypes):
        tensors = {name: _little_endian(name, tensor) for name, tensor in tensors.items()}
        layout = Layout.of(tensors)
    header, table = _header.write(fields, layout)
    if table.is_strip:
        # `out` keeps the result a plain array, even if the tensors are matrices or masked arrays.
        joined = np.empty(table.size, np.uint8).view(layout.dtypes[0])
        arrays = [np.concatenate(list(tensors.values()), axis=None, out=joined)]
    else:
        arrays = [np.ascontiguousarray(tensors[place[0]]).ravel() for place in table.places]
    return [memoryview(header), *[array.view(np.uint8).data for array in arrays]]


def blank(fields: Mapping[str, Any], layout: Layout, as_model: bool = False) -> tuple[Tensor, Table, Tensor]:
    """A body in one buffer, its table, and the bytes of its tensors for the caller to fill."""
    header, table = _header.write(fields, layout, as_model)
    body = buffers.allocate(len(header) + table.size)
    body.data[: len(header)] = header
    return body, table, body[len(header) :]


def allocate(fields: Mapping[str, Any], layout: Layout, as_model: bool = False) -> tuple[Tensor, Views]:
    """A body in one buffer, and views of its tensors for the caller to fill."""
    body, table, data = blank(fields, layout, as_model)
    return body, Views(table, data)


def pack(fields: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Tensor:
    """A body in one buffer."""
    body, views = allocate(fields, Layout.of(tensors))
    for name, view in views.items():
        view[...] = tensors[name]
    return body


def lookalike(start: bytes) -> str | None:
    """What a file is, if it begins as one that people send in place of safetensors."""
    return next((kind for magic, kind in _LOOKALIKES.items() if start.startswith(magic)), None)


def header_size(body: Tensor) -> int:
    """The length of the JSON header, once it is known to lie within the body."""
    size = int.from_bytes(body.data[:8], "little")
    if body.size < 10 or size > body.size - 8 or body.data[8] != ord("{"):
        if body.size > 8 and body.data[8] == ord("{") and size < 1 << 32:
            raise Unreadable(f"the safetensors file is cut short: its header alone needs {size + 8} bytes")
        if body[:64].tobytes().lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{"):
            raise Unreadable("the body is JSON, not safetensors; send it with Content-Type: application/json")
        if kind := lookalike(body[:8].tobytes()):
            raise Unreadable(f"the body is {kind}, not safetensors; save it with the safetensors library")
        raise Unreadable(
            "the body is not safetensors, which starts with an 8-byte length and a JSON header; "
            "with curl, a file goes as --data-binary @FILE"
        )
    return size


def decode(body: Tensor) -> tuple[Fields, Views]:
    """The fields of a uint8 body, and its tensors as views, which may be unaligned."""
    start = 8 + header_size(body)
    fields, table = _header.read(body.data[8:start].tobytes())
    extra = body.size - start - table.size
    if extra > 0:
        raise Unreadable(f"the safetensors file has {extra} bytes after its last tensor")
    if extra:
        ends = {n: start + at + math.prod(shape) * dtype.itemsize for n, shape, dtype, at in table.places}
        name = next(name for name, end in ends.items() if end > body.size)
        raise Unreadable(f"the safetensors file is cut short: tensor {name[:120]!r} ends past its end")
    return fields, Views(table, body[start:])


def _little_endian(name: str, tensor: Tensor) -> Tensor:
    dtype = tensor.dtype.newbyteorder("<") if tensor.dtype.byteorder == ">" else tensor.dtype
    if dtype not in dtypes.CODES:
        raise Invalid(f"tensor {name!r} has dtype {dtype}; use a float, integer or bool dtype")
    return np.asarray(tensor, dtype)
