"""The JSON of a request's fields: what it can hold, and how it is read."""

import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence, Set
from typing import Any

import msgspec

from gradwire.errors import Invalid, Unreadable


def plain(value: Any, path: str = "") -> Any:
    """A value as JSON can hold it. `path` is its place among the fields, as in "optimizer.lr".

    A metric that is not finite becomes "NaN". Any other number must be finite.
    """
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, Mapping):
        return {
            str(key): plain(item, f"{path[:120]}.{key}" if path else str(key)) for key, item in value.items()
        }
    if isinstance(value, Sequence | Set) and not isinstance(value, bytes):
        return [plain(item, path) for item in value]
    if hasattr(value, "tolist"):  # a NumPy, torch or JAX scalar, such as a loss
        return plain(value.tolist(), path)
    if isinstance(value, float) and not math.isfinite(value):
        if path.startswith("metrics."):
            return "NaN"
        raise Invalid(f"{path[:240]!r} is {value}; it must be finite")
    if isinstance(value, float):
        return value
    if path.startswith("metrics."):
        return None  # The server leaves it out, and says so.
    raise Invalid(f"{path} is a {type(value).__name__}, which JSON cannot hold")


def read_json(text: bytes | str, path: str = "") -> Any:
    """Strict JSON, but for metrics that are a bare NaN or Infinity, as Python writes them."""
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError as error:
        try:
            value = plain(json.loads(text if isinstance(text, str) else text.decode()), path)
            # It is read again, because Python's parser lets broken text through.
            return msgspec.json.decode(msgspec.json.encode(value))
        except ValueError:
            raise error from None


def refuse_repeats(where: str, text: bytes | str) -> None:
    """Raises if an object in this valid JSON has a name twice. Fast parsers keep the last, in silence."""

    def check(pairs: list[tuple[str, Any]]) -> None:
        if len(dict(pairs)) != len(pairs):
            name = Counter(name for name, _ in pairs).most_common(1)[0][0]
            raise Unreadable(f"{where} names {name[:120]!r} twice")

    json.loads(text, object_pairs_hook=check)
