"""Turns a worker's binary reply into JSON."""

from collections.abc import Collection, Iterator

import numpy as np
import orjson

from gradwire import codec
from gradwire.dtypes import Tensor, is_float

_PIECE_ELEMENTS = 1 << 15


def write(body: Tensor, flat: Collection[str]) -> list[bytes]:
    """The JSON, in pieces. Parameters named in `flat` take the form {"shape", "data"}."""
    fields, tensors = codec.decode(body)
    pieces = [orjson.dumps(fields)[:-1]]
    for field, named in codec.by_field(tensors, "parameters").items():
        pieces.append(b",%s:{" % orjson.dumps(field))
        for index, (name, tensor) in enumerate(named.items()):
            pieces.append(b"%s%s:" % (b"," if index else b"", orjson.dumps(name)))
            if field == "parameters" and name in flat:
                pieces += [
                    b'{"shape":%s,"data":' % orjson.dumps(tensor.shape),
                    *_nested(tensor.ravel()),
                    b"}",
                ]
            else:
                pieces += _nested(tensor)
        pieces.append(b"}")
    return [*pieces, b"}"]


def _nested(tensor: Tensor) -> Iterator[bytes]:
    if tensor.size <= _PIECE_ELEMENTS:
        yield _whole(tensor)
        return
    rows = _PIECE_ELEMENTS // tensor[0].size
    for start in range(0, len(tensor), rows or 1):
        yield b"," if start else b"["
        yield from [_whole(tensor[start : start + rows])[1:-1]] if rows else _nested(tensor[start])
    yield b"]"


def _whole(tensor: Tensor) -> bytes:
    if tensor.dtype == bool:
        tensor = tensor.view(np.uint8)  # as 0 and 1, which can be sent back
    elif tensor.itemsize == 2 and is_float(tensor.dtype):
        tensor = tensor.astype(np.float32)
    value = tensor[()] if tensor.size else tensor.tolist()
    return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)
