"""Metrics as trainers report them: nested, and mixed with things that are no numbers."""

import math
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import Field, PlainValidator

from gradwire_workers.runtime.schema import quoted, unboxed

_MOST = 100
_LONGEST_NAME = 200


class Reported(dict[str, float | None]):
    """The numbers, with None for one that was not finite. `left_out` names all else."""

    left_out: list[str]


def _leaves(given: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in given.items():
        name = f"{prefix}{key}"
        if not 0 < len(name) <= _LONGEST_NAME:
            raise ValueError(f"a metric's name has 1 to {_LONGEST_NAME} characters, unlike {quoted(name)}")
        if isinstance(value, dict) and value:
            yield from _leaves(value, f"{name}/")
        else:
            yield name, unboxed(value)


def _number(value: Any) -> float | None:
    """None if it is not one."""
    if value == "NA":  # R writes a missing number so.
        return math.nan
    try:
        return None if isinstance(value, bool) else float(value)
    except TypeError, ValueError:
        return None


def _read(given: Any) -> Reported:
    if not isinstance(given, dict):
        raise ValueError('they are an object of names and numbers, as in {"loss": 0.5}')
    metrics = Reported()
    metrics.left_out = []
    for name, value in _leaves(given):
        number = _number(value)
        if name in metrics:
            raise ValueError(f"{quoted(name)} is given twice: once nested, and once with a slash")
        if number is not None:
            metrics[name] = number if math.isfinite(number) else None
        elif len(metrics.left_out) < _MOST:
            metrics.left_out.append(name)
        if len(metrics) > _MOST:
            raise ValueError(f"there may be at most {_MOST} numbers")
    return metrics


Metrics = Annotated[
    dict[str, float | None],
    PlainValidator(_read, json_schema_input_type=dict[str, Any]),
    Field(
        description=f"Up to {_MOST} numbers for the history, such as the loss. Nested names are joined with "
        '`/`. One that is not finite goes as "NaN". Anything else is left out, and named in the reply.'
    ),
]
