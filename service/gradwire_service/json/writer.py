"""Turns a worker's binary reply into JSON, a piece at a time, so that the whole text is never in memory."""

import json
import math
import re
from collections.abc import Collection, Iterator

import numpy as np
import orjson

from gradwire import codec
from gradwire.dtypes import Tensor

_PIECE_ELEMENTS = 1 << 14
_MOST_EMPTY_LISTS = 1024


def write(body: Tensor, flat: Collection[str]) -> Iterator[bytes | memoryview]:
    """Parameters named in `flat` take the form {"shape", "data"}."""
    fields, tensors = codec.decode(body)
    yield orjson.dumps(fields)[:-1]
    for field, named in codec.by_field(tensors, "parameters").items():
        yield b",%s:{" % orjson.dumps(field)
        for index, (name, tensor) in enumerate(named.items()):
            yield b"%s%s:" % (b"," if index else b"", orjson.dumps(name))
            # Shape [10**9, 0] takes no memory, but as nested lists it would.
            hollow = not tensor.size and math.prod(filter(None, tensor.shape)) > _MOST_EMPTY_LISTS
            if hollow or (field == "parameters" and name in flat):
                yield b'{"shape":%s,"data":' % orjson.dumps(tensor.shape)
                yield from _nested(tensor.ravel())
                yield b"}"
            else:
                yield from _nested(tensor)
        yield b"}"
    yield b"}"


def _nested(tensor: Tensor) -> Iterator[bytes | memoryview]:
    if tensor.size <= _PIECE_ELEMENTS:
        yield _whole(tensor)
        return
    rows = _PIECE_ELEMENTS // tensor[0].size
    for start in range(0, len(tensor), rows or 1):
        yield b"," if start else b"["
        if rows:
            yield memoryview(_whole(tensor[start : start + rows]))[1:-1]  # Without its own brackets.
        else:
            yield from _nested(tensor[start])
    yield b"]"


def _whole(tensor: Tensor) -> bytes:
    if tensor.dtype == bool:
        tensor = tensor.view(np.uint8)  # as 0 and 1, which can be sent back
    elif tensor.dtype.names:
        tensor = tensor.view(np.uint8)  # F4, as its bytes
    elif tensor.dtype.kind == "c":
        tensor = np.stack([tensor.real, tensor.imag], axis=-1)
    elif tensor.itemsize <= 2 and tensor.dtype.kind not in "iu":
        tensor = tensor.astype(np.float32)
    value = tensor[()] if tensor.size else tensor.tolist()
    text = orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)
    if b"n" not in text:
        return text
    # orjson has written null for each number that is not finite.
    words = (b'"%s"' % json.dumps(number).encode() for number in tensor[~np.isfinite(tensor)].tolist())
    return re.sub(b"null", lambda _: next(words), text)
