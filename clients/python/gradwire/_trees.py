"""Nested Python values as one safetensors body, with their types. Nothing is pickled.

The structure is JSON. Any value but a number, text or null is a list that starts with its type.
"""

import json
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from gradwire import codec
from gradwire.dtypes import CODES, Tensor
from gradwire.errors import Invalid

_SEQUENCES = {kind.__name__: kind for kind in (tuple, list, set, frozenset)}
_MAPPINGS: dict[str, Callable[[dict[Any, Any]], Any]] = {
    "Counter": Counter,
    "OrderedDict": OrderedDict,
    "dict": dict,
}
_FACTORIES = {kind.__name__: kind for kind in (list, dict, set, int, float)}


class Foreign:
    """How a framework's own types are stored. This base knows none."""

    def simplified(self, value: Any) -> Any | None:
        """A value of plain types that stands for `value`, or None if that is not of this framework."""
        return None

    def restored(self, simplified: Any) -> Any:
        raise Invalid("this mark was made by another framework")


def pack(tree: Any, foreign: Foreign) -> Tensor:
    arrays: dict[str, Tensor] = {}
    text = json.dumps(_Packer(arrays, foreign).node(tree, ""))
    return codec.pack({}, {"tree": np.frombuffer(text.encode(), np.uint8), **arrays})


def unpack(body: Tensor, foreign: Foreign) -> Any:
    arrays = codec.decode(body)[1]
    return _restored(json.loads(arrays["tree"].tobytes()), arrays, foreign)


class _Packer:
    def __init__(self, arrays: dict[str, Tensor], foreign: Foreign) -> None:
        self._arrays = arrays
        self._foreign = foreign

    def node(self, value: Any, path: str) -> Any:
        if isinstance(value, np.ndarray | np.generic) and value.dtype in CODES:
            name = str(len(self._arrays))
            self._arrays[name] = np.asarray(value)
            return ["array" if isinstance(value, np.ndarray) else "scalar", name]
        if value is None or isinstance(value, str | int | float):
            return value
        if (simplified := self._foreign.simplified(value)) is not None:
            return ["foreign", self.node(simplified, path)]
        if isinstance(value, bytes):
            return ["bytes", self.node(np.frombuffer(value, np.uint8), path)]
        if isinstance(value, range):
            return ["range", value.start, value.stop, value.step]
        if isinstance(value, deque):
            return ["deque", self.node(list(value), path), value.maxlen]
        if isinstance(value, defaultdict) and value.default_factory in _FACTORIES.values():
            return ["defaultdict", self.node(dict(value), path), value.default_factory.__name__]  # type: ignore[union-attr]
        if isinstance(value, Mapping):
            kind = type(value).__name__ if type(value).__name__ in _MAPPINGS else "dict"
            return [
                kind,
                *([self.node(key, path), self.node(item, f"{path}/{key}")] for key, item in value.items()),
            ]
        for name, sequence in _SEQUENCES.items():
            if isinstance(value, sequence):
                return [name, *(self.node(item, path) for item in value)]
        raise Invalid(
            f"{path[1:200]} holds a {type(value).__name__}, which cannot be kept without pickling; "
            "a state is made of numbers, text, arrays, tensors and containers of those"
        )


def _restored(node: Any, arrays: Mapping[str, Tensor], foreign: Foreign) -> Any:
    def value_of(child: Any) -> Any:
        return _restored(child, arrays, foreign)

    match node:
        case ["array", name]:
            return arrays[name].copy()
        case ["scalar", name]:
            return arrays[name][()]
        case ["foreign", child]:
            return foreign.restored(value_of(child))
        case ["bytes", child]:
            return value_of(child).tobytes()
        case ["range", *bounds]:
            return range(*bounds)
        case ["deque", child, most]:
            return deque(value_of(child), most)
        case ["defaultdict", child, factory]:
            return defaultdict(_FACTORIES[factory], value_of(child))
        case [kind, *pairs] if kind in _MAPPINGS:
            return _MAPPINGS[kind]({value_of(key): value_of(item) for key, item in pairs})
        case [kind, *items]:
            return _SEQUENCES[kind](map(value_of, items))
    return node
