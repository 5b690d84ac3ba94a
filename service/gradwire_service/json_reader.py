"""Turns a JSON body into fields and arrays, so that workers and the log know only one format."""

import codecs
import math
import re
from array import array
from collections.abc import Collection
from dataclasses import dataclass, field

import msgspec
import numpy as np

from gradwire import codec
from gradwire.dtypes import BY_CODE, BY_NAME, Tensor, is_float
from gradwire.errors import Invalid, NotFinite, Unreadable
from gradwire_workers.schema import Model, quoted

# Numbers are parsed a piece at a time: that bounds both the Python floats alive and the hold on the GIL.
_PIECE_BYTES = 1 << 18
_NUMBER_BYTES = b"0123456789+-.eE \t\r\n"
_MOST_DIMENSIONS = 64
_BARE_WORD = re.compile(rb'("(?:[^"\\]++|\\.)*+")|(-?(?:Infinity|Inf|inf)|NaN|nan|NA)')
_NOT_A_NUMBER = re.compile(rb'"(?:[^"\\]|\\.){0,30}"?|null|true|false|\{')

_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_numbers = msgspec.json.Decoder(list[float]).decode


@dataclass(slots=True)
class Document:
    fields: codec.Fields = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)  # named as in a binary body
    flat: set[str] = field(default_factory=set)  # those given as {"shape", "data"}, as the reply must be


class _Flat(Model):
    shape: list[int]
    dtype: str | None = None


def read(body: Tensor, tensor_fields: Collection[str]) -> Document:
    text = body.data[3:] if body[:3].tobytes() == codecs.BOM_UTF8 else body.data
    try:
        try:
            return _read(text, tensor_fields)
        except msgspec.DecodeError:
            # Python and R write NaN bare. Quoting such words lets the error name the tensor that holds one.
            return _read(_BARE_WORD.sub(lambda found: found[1] or b'"%s"' % found[2], text), tensor_fields)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Unreadable(f"the body is not a JSON object in UTF-8: {error}") from None


def _read(text: memoryview | bytes, tensor_fields: Collection[str]) -> Document:
    document = Document()
    for name, raw in (_members(text) if len(text) else {}).items():
        try:
            if name not in tensor_fields:
                document.fields[name] = msgspec.json.decode(raw)
                continue
            # R writes an empty named list as [], and other languages an absent field as null.
            given = {} if len(raw) < 5 and bytes(raw) in (b"null", b"[]") else _members(raw)
        except msgspec.ValidationError as error:
            wanted = (
                'an object of names and tensors, as in {"w": [1, 2]}' if name in tensor_fields else "finite"
            )
            raise Invalid(f"{quoted(name)} must be {wanted}: {error}") from None
        for tensor, value in given.items():
            where = f"{name} {quoted(tensor)}"
            if memoryview(value)[0] == ord("{"):
                document.flat.add(tensor)
                document.tensors[codec.tagged(name, tensor)] = _with_shape(where, _members(value))
            else:
                document.tensors[codec.tagged(name, tensor)] = _nested(where, memoryview(value))
    return document


def _with_shape(where: str, members: dict[str, msgspec.Raw]) -> Tensor:
    if "data" not in members:
        hint = "; a typed array needs Array.from() before JSON.stringify" if "0" in members else ""
        raise Invalid(f'{where} must be a number, a nested list or {{"shape": [...], "data": [...]}}{hint}')
    data = _nested(where, memoryview(members.pop("data")))
    form = _Flat.parse({name: msgspec.json.decode(raw) for name, raw in members.items()}, where, ["data"])
    if len(form.shape) > _MOST_DIMENSIONS or not all(0 <= length < 2**40 for length in form.shape):
        raise Invalid(f"{where}: a shape is a few lengths, none of them negative")
    if math.prod(form.shape) != data.size or (data.ndim > 1 and data.shape != tuple(form.shape)):
        raise Invalid(f"{where} has shape {form.shape}, which does not fit its {data.size} numbers")
    try:
        return _cast(where, data, form.dtype).reshape(form.shape)
    except ValueError:
        raise Invalid(f"{where}: shape {form.shape} is too large") from None


def _cast(where: str, data: Tensor, name: str | None) -> Tensor:
    if name is None:
        return data
    dtype = BY_NAME[name] if name in BY_NAME else BY_CODE.get(name)
    if dtype is None:
        raise Invalid(f"{where} has dtype {quoted(name)}; use one of {', '.join(BY_NAME)}")
    with np.errstate(all="ignore"):
        cast = data.astype(dtype)
        fits = np.isfinite(cast) if is_float(dtype) else (cast == data) & (abs(data) < 2**53)
    if not fits.all():
        raise Invalid(f"{where} holds {data[~fits].flat[0]}, which {dtype} cannot hold")
    return cast


def _nested(where: str, text: memoryview) -> Tensor:
    """Valid JSON for a number or for nested lists of them. Its brackets and commas alone give the shape."""
    skeleton, values, carried = bytearray(), array("d"), b""
    for start in range(0, len(text), _PIECE_BYTES):
        piece = bytes(text[start : start + _PIECE_BYTES])
        marks = piece.translate(None, _NUMBER_BYTES)
        skeleton += marks
        if marks.translate(None, b"[],"):
            raise _not_a_number(where, text)
        if b"[" in marks or b"]" in marks:
            piece = piece.replace(b"[", b"").replace(b"]", b"")
        last = start + _PIECE_BYTES >= len(text)
        whole, _, carried = (carried + piece, b"", b"") if last else (carried + piece).rpartition(b",")
        if whole.strip(b", \t\r\n"):
            try:
                values.fromlist(_numbers(b"[%s]" % whole))
            except msgspec.ValidationError:
                raise NotFinite(f"{where} holds a number too large for float64") from None
            except msgspec.DecodeError:
                raise _ragged(where) from None
    shape = _shape(where, skeleton)
    if shape and shape[-1] == 1 and not values:
        shape[-1] = 0
    if len(values) != math.prod(shape):
        raise _ragged(where)
    return np.frombuffer(values, float).reshape(shape) if values else np.empty(shape)


def _shape(where: str, skeleton: bytearray) -> list[int]:
    start = skeleton[: _MOST_DIMENSIONS + 1]
    depth = len(start) - len(start.lstrip(b"["))
    if depth > _MOST_DIMENSIONS:
        raise Invalid(f"{where} is nested more than {_MOST_DIMENSIONS} deep")
    shape: list[int] = []
    item = b""
    for level in range(1, depth + 1):
        # The first list of this level ends where this many brackets first close together.
        length = skeleton.find(b"]" * level) + level - (depth - level)
        shape.insert(0, max(1, (length - 1) // (len(item) + 1)))
        item = b"[%s%s]" % ((item + b",") * (shape[0] - 1), item)
    if item != skeleton:
        raise _ragged(where)
    return shape


def _ragged(where: str) -> Invalid:
    return Invalid(f"{where} is ragged: the lists at each depth must all have one length")


def _not_a_number(where: str, text: memoryview) -> Invalid:
    found = _NOT_A_NUMBER.search(text)
    word = bytes(found[0]).decode(errors="replace") if found else ""
    if word == "null" or word.strip('"-') in ("NaN", "nan", "NA", "Infinity", "Inf", "inf"):
        return NotFinite(f"{where} holds {word}; values must be finite numbers")
    return Invalid(f"{where} holds {'an object' if word == '{' else word}, which is not a number")
