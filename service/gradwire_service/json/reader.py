"""Turns a JSON body into fields and arrays, so that workers and the log know only one format.

It walks the outer objects itself: a parser given the whole body would hold the GIL for as long as it took,
build a Python float for every number, and keep the last of two equal names without a word.
"""

import codecs
import math
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np

from gradwire import codec
from gradwire.dtypes import BY_CODE, BY_NAME, CODES, MOST_DIMENSIONS, OPAQUE, Tensor, is_float
from gradwire.errors import Invalid, TooLarge, Unreadable
from gradwire_service.json import tensors
from gradwire_service.limits import Limits
from gradwire_workers.runtime.schema import Model, quoted

_ReadTensor = Callable[[str, memoryview, int], tuple[Tensor, int]]

_MAY_BE_INFINITE = ("parameters", "buffers", "tensors")
_DEEPEST_FIELD = 32
_SPACE = rb"[ \t\r\n]*+"
_STRING = rb'"(?:[^"\\]++|\\.)*+"'
_skip_space = re.compile(_SPACE).match
_open_object = re.compile(rb"\{%s(\})?" % _SPACE).match
_name = re.compile(rb"%s(%s)%s:%s" % (_SPACE, _STRING, _SPACE, _SPACE)).match
_after_member = re.compile(rb"%s(?:,|(\}))" % _SPACE).match
_nothing = re.compile(rb"null|\[%s\]" % _SPACE).match
_scalar = re.compile(rb"%s|[^,}]*+" % _STRING).match
_to_bracket = re.compile(rb'(?:[^"{}\[\]]++|%s)*+(?:([{\[])|[}\]])' % _STRING).match


@dataclass(slots=True)
class Document:
    fields: codec.Fields = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)  # named as in a binary body
    flat: set[str] = field(default_factory=set)  # those given as {"shape", "data"}, as the reply must be


class _Flat(Model):
    shape: list[int]
    dtype: str | None = None


def read(body: Tensor, tensor_fields: Collection[str], limits: Limits) -> Document:
    return _Reader(body.data, limits).document(tensor_fields)


class _Reader:
    def __init__(self, text: memoryview, limits: Limits) -> None:
        self._text = text
        self._limits = limits
        self._at = 3 if bytes(text[:3]) == codecs.BOM_UTF8 else 0
        self._room = limits.fields_bytes

    def document(self, tensor_fields: Collection[str]) -> Document:
        document = Document()
        self._take(_skip_space)
        if self._at == len(self._text):
            return document
        if self._text[self._at] != ord("{") or 0 in self._text[:2]:
            raise Unreadable(f"the body is {self._what_else()}")
        for name in self._members("the body"):
            if name in tensor_fields:
                self._tensors(name, document)
            else:
                document.fields[name] = self._field(quoted(name), name)
        self._take(_skip_space)
        if self._at != len(self._text):
            raise self._expected("nothing more")
        return document

    def _what_else(self) -> str:
        start = bytes(self._text[:8])
        if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, b"{\0", b"\0{")):
            return "UTF-16; save it as UTF-8"
        if kind := codec.lookalike(start):
            return f"{kind}; send JSON, or a file saved with the safetensors library"
        return f'not a JSON object such as {{"name": ...}}: it starts with {self._ahead()}'

    def _take(self, match: Any) -> Any:
        """Moves past a pattern, if it is next. The bound keeps any one match brief."""
        if found := match(self._text, self._at, self._at + self._limits.fields_bytes):
            self._at = found.end()
        return found

    def _ahead(self) -> str:
        return quoted(bytes(self._text[self._at : self._at + 20]).decode(errors="replace"))

    def _expected(self, what: str) -> Unreadable:
        self._take(_skip_space)
        if self._at == len(self._text):
            return Unreadable(f"the JSON is cut short: {what} should follow")
        return Unreadable(f"the JSON has {self._ahead()} at byte {self._at}, where {what} should be")

    def _members(self, where: str) -> Iterator[str]:
        """The names of the object that is next. The caller reads each one's value."""
        seen: set[str] = set()
        closed = self._take(_open_object)[1]
        while not closed:
            found = self._take(_name)
            if not found:
                raise self._expected("a name in double quotes and a colon")
            name = _parse(f"a name in {where}", found[1])
            if name in seen:
                raise Unreadable(f"{where} names {quoted(name)} twice")
            if len(seen) >= max(self._limits.tensors, 100):
                raise TooLarge(f"{where} is past the limit of {self._limits.tensors} names (--max-tensors)")
            if self._at == len(self._text):
                raise self._expected("a value")
            seen.add(name)
            yield name
            found = self._take(_after_member)
            if not found:
                raise self._expected("a comma or a closing brace")
            closed = found[1]

    def _field(self, where: str, name: str) -> Any:
        start = self._at
        depth = 0
        if self._text[start] not in b"{[":
            self._take(_scalar)
        while (depth or self._at == start) and self._at - start <= self._room:
            found = self._take(_to_bracket)
            if not found:
                self._at = len(self._text)
                break
            depth += 1 if found[1] else -1
            if depth > _DEEPEST_FIELD:
                raise Invalid(f"{where} is nested more than {_DEEPEST_FIELD} deep")
        self._room -= self._at - start
        if self._room <= 0:
            raise TooLarge(
                f"{where} is not a field of tensors, and takes the others past their limit of "
                f"{self._limits.fields_bytes} bytes (--max-fields)"
            )
        return _parse(where, bytes(self._text[start : self._at]), name)

    def _tensors(self, name: str, document: Document) -> None:
        if self._text[self._at] != ord("{"):
            # R writes an empty named list as [], and other languages an absent field as null.
            if self._take(_nothing):
                return
            raise Invalid(f'{quoted(name)} must be an object of names and tensors, as in {{"w": [1, 2]}}')
        read_tensor = tensors.read_with_infinities if name in _MAY_BE_INFINITE else tensors.read
        for tensor in self._members(name):
            where = f"{name} {quoted(tensor)}"
            if self._text[self._at] == ord("{"):
                document.flat.add(tensor)
                document.tensors[codec.tagged(name, tensor)] = self._with_shape(where, read_tensor)
            else:
                document.tensors[codec.tagged(name, tensor)] = self._nested(where, read_tensor)

    def _nested(self, where: str, read_tensor: _ReadTensor) -> Tensor:
        tensor, self._at = read_tensor(where, self._text, self._at)
        return tensor

    def _with_shape(self, where: str, read_tensor: _ReadTensor) -> Tensor:
        data = None
        others = {}
        room = self._room
        for name in self._members(where):
            if name == "data" and self._text[self._at] != ord("{"):
                data = self._nested(where, read_tensor)
            elif name in ("0", "data"):
                raise tensors.holds_object(where)
            else:
                others[name] = self._field(f"{where}: {quoted(name)}", f"{where}.{name}")
        self._room = room  # none of it is kept
        if data is None:
            raise Invalid(f'{where} must be a number, a nested list or {{"shape": [...], "data": [...]}}')
        form = _Flat.parse(others, where, ["data"])
        if len(form.shape) > MOST_DIMENSIONS or not all(0 <= n < 2**40 for n in form.shape):
            raise Invalid(f"{where}: a shape is a few lengths, none of them negative")
        if math.prod(form.shape) != data.size or (data.ndim > 1 and data.shape != tuple(form.shape)):
            given = f"data of shape {list(data.shape)}" if data.ndim > 1 else f"{data.size} numbers"
            raise Invalid(f"{where} has shape {form.shape}, which does not fit its {given}")
        try:
            return _cast(where, data, form.dtype).reshape(form.shape)
        except ValueError:
            raise Invalid(f"{where}: shape {form.shape} is too large") from None


def _parse(where: str, text: bytes, path: str = "") -> Any:
    try:
        value = codec.read_json(text, path)
        if b"{" in text:
            codec.refuse_repeats(where, text)
        return value
    except (msgspec.DecodeError, ValueError) as error:
        raise Unreadable(f"{where} is not valid JSON in UTF-8: {error}") from None


def _cast(where: str, data: Tensor, name: str | None) -> Tensor:
    if name is None:
        return data
    dtype = BY_NAME[name] if name in BY_NAME else BY_CODE.get(name)
    if dtype is None:
        raise Invalid(f"{where} has dtype {quoted(name)}; use one of {', '.join(BY_NAME)}")
    if CODES[dtype] in OPAQUE:
        raise Invalid(f"{where}: a tensor of {name} goes as safetensors, and not as JSON")
    with np.errstate(all="ignore"):
        cast = data.astype(dtype)
        fits = np.isfinite(cast) | (cast == data) if is_float(dtype) else (cast == data) & (abs(data) < 2**53)
    if not fits.all():
        raise Invalid(f"{where} holds {data[~fits].flat[0]}, which {dtype} cannot hold")
    return cast
