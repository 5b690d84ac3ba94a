"""The bodies of requests, from a caller's fields and tensors, or from a file."""

import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from gradwire import _header, _lazy
from gradwire._files import FilePath
from gradwire._json import plain
from gradwire._transport.messages import PIECE_BYTES, Parts, Progress
from gradwire.dtypes import Tensor
from gradwire.errors import Invalid

type Tensors = Mapping[str, Any]


@dataclass(slots=True)
class Body:
    parts: Parts
    size: int

    def reported(self, progress: Progress | None) -> Body:
        """The same bytes, with `progress` told of each slice that has been sent."""
        return Body(_Reported(self, progress), self.size) if progress else self


def body(fields: Mapping[str, Any], main: Tensors | None = None, **tagged: Tensors | None) -> Body:
    """A request's body from its fields (None for absent), its untagged tensors and the other fields' ones."""
    present = {name: value for name, value in fields.items() if value is not None}
    tensors = {}
    for field, given in (("", main), *tagged.items()):
        if given is not None:
            require_mapping(given)
            tensors[field] = given
    if not tensors:
        return exact_body(present)
    parts = _lazy.array_bodies.encode(plain(present) if present else present, tensors)
    return Body(parts, sum(map(len, parts)))


def exact_body(fields: Mapping[str, Any]) -> Body:
    """A body with no tensors, in which None is sent as null."""
    header, _ = _header.write(plain(fields), _header.Layout.of({}))
    return Body([header], len(header))


def require_mapping(tensors: object) -> None:
    if not isinstance(tensors, Mapping):
        raise Invalid(f"tensors are a mapping of name to array, not a {type(tensors).__name__}")


def file_body(file: FilePath | Tensor) -> Body:
    """A safetensors file as a body: from its path, or from its bytes as uint8."""
    if isinstance(file, str | os.PathLike):
        # An error in opening it would pass for the network's once it is being sent, and be retried.
        with open(file, "rb") as opened:
            return Body(_File(file), os.fstat(opened.fileno()).st_size)
    if not isinstance(file, _lazy.numpy.ndarray):
        raise Invalid(
            f"a file is given as a path, or as its bytes in a uint8 array, not a {type(file).__name__}"
        )
    return Body([file.data], file.size)


def ties(tensors: Tensors | None) -> dict[str, str] | None:
    """The second names of tied weights in a torch model's `state_dict`, each with its first name."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(tensors, Mapping):
        return None
    of_torch = {name: tensor for name, tensor in tensors.items() if isinstance(tensor, torch.Tensor)}
    if not of_torch:
        return None
    from gradwire.torch._arrays import tied_names

    return tied_names(of_torch) or None


class Frozen(str):
    """A pattern in `buffers` that names a frozen weight. `buffers_of` lists a model's that way."""

    __slots__ = ()


def with_frozen(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings, with the `Frozen` patterns of `buffers` moved to `frozen`."""
    buffers = settings.get("buffers")
    if not isinstance(buffers, list | tuple) or not any(isinstance(each, Frozen) for each in buffers):
        return settings
    also = settings.get("frozen") or []
    frozen = [str(each) for each in buffers if isinstance(each, Frozen)]
    return settings | {
        "buffers": [each for each in buffers if not isinstance(each, Frozen)],
        "frozen": [*frozen, *([also] if isinstance(also, str) else also)],
    }


class _File:
    """A file's bytes, read afresh for each attempt to send them."""

    def __init__(self, path: FilePath) -> None:
        self._path = path

    def __iter__(self) -> Iterator[bytes]:
        with open(self._path, "rb") as file:
            while piece := file.read(PIECE_BYTES):
                yield piece


class _Reported:
    def __init__(self, body: Body, progress: Progress) -> None:
        self._body = body
        self._progress = progress

    def __iter__(self) -> Iterator[memoryview | bytes]:
        sent = 0
        for part in self._body.parts:
            for start in range(0, len(part), PIECE_BYTES):
                piece = part[start : start + PIECE_BYTES]
                yield piece
                sent += len(piece)
                self._progress(sent, self._body.size)
