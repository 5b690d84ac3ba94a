"""The bodies of requests, from a caller's tensors or file."""

import os
import sys
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np

from gradwire import codec
from gradwire._plans import Body, Progress
from gradwire.dtypes import Tensor
from gradwire.errors import Invalid

type Tensors = Mapping[str, Any]
type FilePath = str | os.PathLike[str]

_PIECE_BYTES = 1 << 20


def ties(tensors: Tensors | None) -> dict[str, str] | None:
    """The second names of tied weights in a torch model's `state_dict`, each with its first name."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(tensors, Mapping):
        return None
    from gradwire.torch._arrays import place_of

    first: dict[Hashable, str] = {}
    tied = {}
    for name, tensor in tensors.items():
        if isinstance(tensor, torch.Tensor):
            earlier = first.setdefault(place_of(tensor), name)
            # One plain tensor under two names only gives two of them the same first value.
            if earlier != name and (tensor is not tensors[earlier] or isinstance(tensor, torch.nn.Parameter)):
                tied[name] = earlier
    return tied or None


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


def as_array(name: str, value: Any) -> Tensor:
    if isinstance(value, np.ndarray):
        return value
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        from gradwire.torch._arrays import to_array

        # A quantization observer resizes its tiny buffers, which torch cannot once NumPy has had a view.
        return to_array(value if value.numel() > 1 else value.detach().clone())
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise Invalid(f"tensor {name!r} cannot be read as an array: {error}") from None
    # As in JSON, plain numbers are floats: [1, 2] is a parameter, not an integer buffer.
    return array.astype(float) if array.dtype.kind == "i" and not hasattr(value, "dtype") else array


def file_body(file: FilePath | Tensor, progress: Progress | None) -> Body:
    """A safetensors file as a body: from its path, or from its bytes as uint8."""
    if isinstance(file, np.ndarray):
        return Body([file.data], file.size)
    if not isinstance(file, str | os.PathLike):
        raise Invalid(
            f"a file is given as a path, or as its bytes in a uint8 array, not a {type(file).__name__}"
        )
    pieces = _File(file, progress)
    return Body(pieces, pieces.size)


class _File:
    """A file's bytes, read afresh for each attempt to send them."""

    def __init__(self, path: FilePath, progress: Progress | None) -> None:
        self.path = path
        self.progress = progress
        self.size = os.path.getsize(path)

    def __iter__(self) -> Iterator[bytes]:
        with open(self.path, "rb") as file:
            while piece := file.read(_PIECE_BYTES):
                yield piece
                if self.progress:
                    self.progress(file.tell(), self.size)


class Reported:
    """A body in memory, in slices, with its progress reported after each."""

    def __init__(self, body: Body, progress: Progress) -> None:
        self.body = body
        self.progress = progress

    def __iter__(self) -> Iterator[memoryview | bytes]:
        sent = 0
        for part in self.body.parts:
            for start in range(0, len(part), _PIECE_BYTES):
                piece = part[start : start + _PIECE_BYTES]
                yield piece
                sent += len(piece)
                self.progress(sent, self.body.size)
