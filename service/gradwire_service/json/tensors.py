"""Reads a JSON number, or nested lists of them, as an array. The brackets and commas alone give the shape."""

import math
import re
import struct
import time
from collections.abc import Iterable
from itertools import chain
from typing import Any

import numpy as np
import orjson

from gradwire.dtypes import MOST_DIMENSIONS, Tensor
from gradwire.errors import Error, Invalid, NotFinite, Unreadable

# Numbers are parsed a piece at a time: that bounds both the Python floats alive and the hold on the GIL.
_PIECE_BYTES = 1 << 17
FIRST_PIECE_BYTES = 1024  # pieces grow from this, or many short tensors would each copy a whole one
_NUMBER_BYTES = b"0123456789+-.eE \t\r\n"
_KEY = re.compile(rb'"(?:[^"\\]++|\\.)*+"\s*+:')
_INFINITY = re.compile(rb'"?(-?)Infinity"?')
_WITH_INFINITIES = re.compile(rb'(?:[][0-9+.eE,\s-]++|Infinity|"-?Infinity"(?!\s*:))++')
_NOT_A_NUMBER = re.compile(rb'"(?:[^"\\]|\\.){0,30}"?|\{|-?[A-DF-Za-df-z]\w{0,30}')


def commas(body: Tensor) -> int:
    """About as many as it has numbers."""
    starts = range(0, body.size, _PIECE_BYTES)
    return sum(int(np.count_nonzero(body[start : start + _PIECE_BYTES] == ord(","))) for start in starts)


def read_with_infinities(where: str, text: memoryview, start: int) -> tuple[Tensor, int]:
    """`read`, for a value that may hold "Infinity" and "-Infinity". Only one that does is read slowly."""
    try:
        return read(where, text, start)
    except NotFinite:
        found = _WITH_INFINITIES.match(text, start)
        value = found[0].rstrip().removesuffix(b",") if found else b""
        if b"Infinity" not in value or value.count(b"[") != value.count(b"]"):
            raise
    # The two readings differ just where the infinities are, and the second has their signs.
    zeros, signs = (
        read(where, memoryview(_INFINITY.sub(stand_in, value) + b"}"), 0)[0]
        for stand_in in (b"0", rb"\g<1>1")
    )
    return np.where(zeros == signs, zeros, np.copysign(np.inf, signs)), start + len(value)


def read(where: str, text: memoryview, start: int) -> tuple[Tensor, int]:
    """The value of an object's member that begins at `start`, and where it ends."""
    skeleton = bytearray()  # The value's brackets and commas.
    values = bytearray()
    at = start
    depth = 0
    window = FIRST_PIECE_BYTES
    last = False
    while not last:
        piece, last = _piece(where, text, at, window)
        marks = piece.translate(None, _NUMBER_BYTES)
        if marks.translate(None, b"[],"):
            raise _not_a_number(where, piece, at)
        if at == start:
            rank = len(marks) - len(marks.lstrip(b"["))
        after = depth + marks.count(b"[") - marks.count(b"]")
        if max(rank, depth, after) > MOST_DIMENSIONS:
            raise Invalid(f"{where} is nested more than {MOST_DIMENSIONS} deep")
        unpaired = after != 0 if last else after <= 0
        if unpaired:
            raise Unreadable(f"the brackets of {where} do not pair up, at byte {at + len(piece)} of the JSON")
        values += _numbers(where, b"[" * depth + piece + b"]" * after, rank, at - depth)
        skeleton += marks if last else marks + b","
        at += len(piece) if last else len(piece) + 1
        depth = after
        window = min(8 * window, _PIECE_BYTES)
        if len(piece) > _PIECE_BYTES // 2:
            # This hands over the GIL. Otherwise the event loop would wait 5 ms after each system call.
            time.sleep(0)
    shape = _shape(where, skeleton, rank)
    if shape and shape[-1] == 1 and not values:
        shape[-1] = 0
    if len(values) != 8 * math.prod(shape):
        raise _ragged(where)
    return np.ndarray(shape, float, values), at


def _piece(where: str, text: memoryview, at: int, window: int) -> tuple[bytes, bool]:
    """The text up to the value's end, and True, or else up to a comma within the value."""
    while True:
        piece = bytes(text[at : at + window])
        # Lists of numbers hold neither braces nor quotes, so the first of those is past the end.
        for mark in b'"}{':
            found = piece.find(mark)
            if found >= 0:
                piece = piece[:found]
        stop = at + len(piece)
        if stop == len(text):
            raise Unreadable(f"the JSON is cut short, in {where}")
        if len(piece) < window:
            if text[stop] == ord("}"):
                return piece, True
            if not _KEY.match(text, stop, stop + _PIECE_BYTES):
                raise _not_a_number(where, bytes(text[stop : stop + 64]), stop)
            return piece.rstrip().removesuffix(b","), True
        # Not at a comma that only space follows, since that may be the one before the next member.
        cut = piece.rstrip().rfind(b",", 0, -1)
        if cut >= 0:
            return piece[:cut], False
        if window >= _PIECE_BYTES:
            raise Unreadable(f"{where} goes on for {window} bytes without a comma")
        window *= 2


def _numbers(where: str, text: bytes, rank: int, offset: int) -> bytes:
    try:
        parsed = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        if "infinity" in error.msg:
            raise NotFinite(f"{where} holds a number too large for float64") from None
        raise Unreadable(f"{where} is not valid JSON, at byte {offset + error.pos}: {error.msg}") from None
    items: Iterable[Any] = parsed if rank else [parsed]
    for _ in range(rank - 1):
        items = chain.from_iterable(items)
    try:
        flat = tuple(items)
        return struct.pack(f"{len(flat)}d", *flat)
    except TypeError, struct.error:
        raise _ragged(where) from None


def _shape(where: str, skeleton: bytearray, rank: int) -> list[int]:
    """Reads the lengths off the first list at each depth, and requires the skeleton that they imply."""
    shape: list[int] = []
    item = b""
    for level in range(1, rank + 1):
        # The first list of this level ends where this many brackets first close together.
        length = skeleton.find(b"]" * level) + level - (rank - level)
        shape.insert(0, max(1, (length - 1) // (len(item) + 1)))
        item = b"[%s%s]" % ((item + b",") * (shape[0] - 1), item)
    if item != skeleton:
        raise _ragged(where)
    return shape


def _ragged(where: str) -> Invalid:
    return Invalid(f"{where} is ragged: the lists at each depth must all have one length")


def holds_object(where: str) -> Invalid:
    return Invalid(f"{where} holds an object, not numbers; a typed array needs Array.from() before stringify")


def _not_a_number(where: str, piece: bytes, offset: int) -> Error:
    found = _NOT_A_NUMBER.search(piece)
    if found is None:
        return Unreadable(
            f"{where} is not valid JSON, after byte {offset}: it may hold only numbers and lists"
        )
    word = found[0].decode(errors="replace")
    # Python and R write NaN bare, or quoted, and JavaScript as null.
    if word.strip('"-').lower() in ("null", "none", "nan", "na", "infinity", "inf"):
        return NotFinite(f"{where} holds {word}; values must be finite numbers")
    return holds_object(where) if word == "{" else Invalid(f"{where} holds {word}, which is not a number")
