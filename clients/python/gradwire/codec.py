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
from gradwire._header import Layout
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
    """The pieces of a body. They share memory with each tensor that is little-endian and in C order."""
    plain = {name: _plain(name, tensor) for name, tensor in tensors.items()}
    header, table = _header.write(fields, {name: (t.dtype, t.shape) for name, t in plain.items()})
    return [memoryview(header), *[plain[place[0]].ravel().view(np.uint8).data for place in table.places]]


def allocate(
    fields: Mapping[str, Any], layout: Layout, as_model: bool = False
) -> tuple[Tensor, dict[str, Tensor]]:
    """A body in one buffer, and views of its tensors for the caller to fill."""
    header, table = _header.write(fields, layout, as_model)
    body = buffers.allocate(len(header) + table.size)
    body.data[: len(header)] = header
    return body, _views(table, body, len(header))


def pack(fields: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Tensor:
    """A body in one buffer."""
    body, views = allocate(fields, {name: (t.dtype, t.shape) for name, t in tensors.items()})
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


def decode(body: Tensor) -> tuple[Fields, dict[str, Tensor]]:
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
    return fields, _views(table, body, start)


def _views(table: _header.Table, body: Tensor, start: int) -> dict[str, Tensor]:
    return {name: np.ndarray(shape, dtype, body, start + at) for name, shape, dtype, at in table.places}


def _plain(name: str, tensor: Tensor) -> Tensor:
    dtype = tensor.dtype.newbyteorder("<") if tensor.dtype.byteorder == ">" else tensor.dtype
    if dtype not in dtypes.CODES:
        raise Invalid(f"tensor {name!r} has dtype {dtype}; use a float, integer or bool dtype")
    return np.asarray(tensor, dtype, order="C")
