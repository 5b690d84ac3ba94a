"""The binary body: a safetensors file whose `__metadata__.gradwire` holds the other fields as JSON.

The official library copies every tensor, ignores strides and lacks BF16 for NumPy, hence this codec.
"""

import json
import math
import re
from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Any, TypeAlias

import msgspec
import numpy as np

from gradwire import buffers
from gradwire.dtypes import BY_CODE, CODES, DType, Tensor
from gradwire.errors import Invalid, Unreadable

MEDIA_TYPE = "application/vnd.safetensors"

Fields: TypeAlias = dict[str, Any]
Layout: TypeAlias = Mapping[str, tuple[DType, tuple[int, ...]]]

_METADATA = "__metadata__"
_LOOKALIKES = {
    b"\x93NUMPY": "a .npy file",
    b"PK\x03\x04": "a zip file (torch.save or .npz)",
    **dict.fromkeys((b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"), "a pickle"),
    b"\x1f\x8b": "gzip",
}

_has_long_digits = re.compile(r"[-\s:,\[]\d{19}").search

_Size = Annotated[int, msgspec.Meta(ge=0)]


class _Slot(msgspec.Struct, gc=False):
    dtype: str
    shape: tuple[_Size, ...]
    data_offsets: tuple[_Size, _Size]


_read_header = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_read_slot = msgspec.json.Decoder(_Slot).decode
_read_metadata = msgspec.json.Decoder(dict[str, str] | None).decode
_read_fields = msgspec.json.Decoder(dict[str, Any]).decode


def tagged(field: str, name: str) -> str:
    """The name under which a tensor of `field` travels."""
    return f"@{field}/{name}"


def by_field(tensors: Mapping[str, Tensor], default: str) -> dict[str, dict[str, Tensor]]:
    """Sorts tensors into their fields; an untagged one belongs to `default`."""
    fields: dict[str, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        field, _, name = key[1:].partition("/") if key.startswith("@") else (default, "", key)
        if fields.setdefault(field, {}).setdefault(name, tensor) is not tensor:
            raise Invalid(f"{field} names {name[:120]!r} twice")
    return fields


def encode(fields: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> list[memoryview]:
    """The pieces of a body. They share memory with each tensor that is little-endian and in C order."""
    plain = {name: _plain(name, tensor) for name, tensor in tensors.items()}
    header, offsets, _ = _header(fields, {name: (t.dtype, t.shape) for name, t in plain.items()})
    return [memoryview(header), *(plain[name].reshape(-1).view(np.uint8).data for name in offsets)]


def allocate(fields: Mapping[str, Any], layout: Layout) -> tuple[Tensor, dict[str, Tensor]]:
    """A body in one buffer, and views of its tensors for the caller to fill."""
    header, offsets, size = _header(fields, layout)
    body = buffers.allocate(len(header) + size)
    body.data[: len(header)] = header
    return body, {
        name: np.ndarray(shape, dtype, body, len(header) + offsets[name])
        for name, (dtype, shape) in layout.items()
    }


def pack(fields: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Tensor:
    """A body in one buffer."""
    body, views = allocate(fields, {name: (t.dtype, t.shape) for name, t in tensors.items()})
    for name, view in views.items():
        view[...] = tensors[name]
    return body


def lookalike(start: bytes) -> str | None:
    """What a file is, if it begins as one that people send in place of safetensors."""
    return next((kind for magic, kind in _LOOKALIKES.items() if start.startswith(magic)), None)


def refuse_repeats(where: str, text: bytes | str) -> None:
    """Raises if an object in this valid JSON has a name twice. Fast parsers keep the last, in silence."""

    def check(pairs: list[tuple[str, Any]]) -> None:
        if len(dict(pairs)) != len(pairs):
            name = Counter(name for name, _ in pairs).most_common(1)[0][0]
            raise Unreadable(f"{where} names {name[:120]!r} twice")

    json.loads(text, object_pairs_hook=check)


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
    fields, slots = _parse(body[8:start].tobytes())
    tensors = {name: _view(name, slot, body, start) for name, slot in slots.items()}
    end = 0
    for first, last in sorted(slot.data_offsets for slot in slots.values()):
        if first != end:
            raise Unreadable(f"the safetensors data has a gap or an overlap at byte {min(first, end)}")
        end = last
    if start + end != body.size:
        raise Unreadable(f"the safetensors file has {body.size - start - end} bytes after its last tensor")
    return fields, tensors


def _plain(name: str, tensor: Tensor) -> Tensor:
    dtype = tensor.dtype.newbyteorder("<") if tensor.dtype.byteorder == ">" else tensor.dtype
    if dtype not in CODES:
        raise Invalid(f"tensor {name!r} has dtype {dtype}; use a float, integer or bool dtype")
    return np.asarray(tensor, dtype, order="C")


def _header(fields: Mapping[str, Any], layout: Layout) -> tuple[bytes, dict[str, int], int]:
    if _METADATA in layout:
        raise Invalid(f"{_METADATA!r} cannot be a tensor's name")
    entries: dict[str, Any] = {_METADATA: {"gradwire": msgspec.json.encode(fields).decode()}}
    entries.update(dict.fromkeys(layout))
    offsets, end = {}, 0
    # The header keeps the caller's order; the data puts wide types first, which aligns every tensor.
    for name, (dtype, shape) in sorted(layout.items(), key=lambda item: -item[1][0].itemsize):
        offsets[name] = end
        end += math.prod(shape) * dtype.itemsize
        entries[name] = _Slot(CODES[dtype], shape, (offsets[name], end))
    text = msgspec.json.encode(entries)
    text += b" " * (-(len(text) + 8) % 64)
    return len(text).to_bytes(8, "little") + text, offsets, end


def _parse(header: bytes) -> tuple[Fields, dict[str, _Slot]]:
    where = "header"
    try:
        entries = _read_header(header)
        where = _METADATA
        names, metadata = len(entries), _read_metadata(entries.pop(_METADATA, b"null")) or {}
        where = f"{_METADATA}.gradwire"
        text = metadata.get("gradwire", "{}")
        fields, colons = _read_fields(text), text.count(":")
        if _has_long_digits(text):
            fields = json.loads(text, parse_int=_within_64_bits)
        # Each name has a colon, so only a spare colon calls for the slow search for a repeated name.
        if colons != len(fields):
            refuse_repeats(where, text)
        slots = {}
        for where, entry in entries.items():
            slots[where] = _read_slot(entry)
        where = "header"
        if header.count(b":") != names + 3 * len(slots) + len(metadata) + colons:
            refuse_repeats("the safetensors header", header)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise Unreadable(f"cannot read {where[:120]!r} of the safetensors file: {error}") from None
    return fields, slots


def _within_64_bits(digits: str) -> int | float:
    """JavaScript prints 1e20 as an integer, which neither the log nor a reply could hold as one."""
    if len(digits) > 300:
        raise ValueError("a number is too large")
    return int(digits) if -(2**63) <= int(digits) < 2**64 else float(digits)


def _view(name: str, slot: _Slot, body: Tensor, start: int) -> Tensor:
    first, last = slot.data_offsets
    dtype = BY_CODE.get(slot.dtype)
    if dtype is None:
        raise Invalid(f"tensor {name[:120]!r} has dtype {slot.dtype[:20]!r}; use one of {', '.join(BY_CODE)}")
    if start + last > body.size:
        raise Unreadable(f"the safetensors file is cut short: tensor {name[:120]!r} ends past its end")
    try:
        tensor: Tensor = np.ndarray(slot.shape, dtype, body, start + first)
        if tensor.nbytes == last - first:
            return tensor
    except (ValueError, TypeError, OverflowError):
        pass
    raise Unreadable(
        f"tensor {name[:120]!r} has {last - first} bytes, which is not {slot.dtype} of shape "
        f"{list(slot.shape[:64])}"
    )
