"""The bodies of requests, from a caller's tensors or file."""

import os
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from gradwire import codec
from gradwire._plans import Body, Progress
from gradwire.dtypes import Tensor
from gradwire.errors import Invalid

Tensors: TypeAlias = Mapping[str, Any]
FilePath: TypeAlias = str | os.PathLike[str]

_PIECE_BYTES = 1 << 20


def body(fields: Mapping[str, Any], main: Tensors | None = None, **tagged: Tensors | None) -> Body:
    """A request's body from its fields (None for absent), its untagged tensors and the other fields' ones."""
    tensors = {}
    for field, given in (("", main), *tagged.items()):
        if given is not None and not isinstance(given, Mapping):
            raise Invalid(f"tensors are a mapping of name to array, not a {type(given).__name__}")
        for name, value in (given or {}).items():
            if not isinstance(name, str) or name.startswith("@"):
                raise Invalid(f"a tensor's name is text that does not start with '@', unlike {name!r}")
            tensors[codec.tagged(field, name) if field else name] = as_array(name, value)
    return Body.of({name: value for name, value in fields.items() if value is not None}, tensors)


def as_array(name: str, value: Any) -> Tensor:
    if isinstance(value, np.ndarray):
        return value
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise Invalid(f"tensor {name!r} cannot be read as an array: {error}") from None
    # As in JSON, plain numbers are floats: [1, 2] is a parameter, not an integer buffer.
    return array.astype(float) if array.dtype.kind == "i" and not hasattr(value, "dtype") else array


class File:
    """A file's bytes, read afresh for each attempt to send them."""

    def __init__(self, path: FilePath, progress: Progress | None) -> None:
        self.path, self.progress, self.size = path, progress, os.path.getsize(path)

    def __iter__(self) -> Iterator[bytes]:
        with open(self.path, "rb") as file:
            while piece := file.read(_PIECE_BYTES):
                yield piece
                if self.progress:
                    self.progress(file.tell(), self.size)

    def body(self) -> Body:
        return Body(self, self.size)


class Reported:
    """A body in memory, in slices, with its progress reported after each."""

    def __init__(self, body: Body, progress: Progress) -> None:
        self.body, self.progress = body, progress

    def __iter__(self) -> Iterator[memoryview | bytes]:
        sent = 0
        for part in self.body.parts:
            for start in range(0, len(part), _PIECE_BYTES):
                yield (piece := part[start : start + _PIECE_BYTES])
                self.progress(sent := sent + len(piece), self.body.size)
