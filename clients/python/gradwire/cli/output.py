"""What the commands print. Users' text is never read as markup or as a terminal's control codes."""

import json
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

_GAP = "  "


def printable(text: str) -> str:
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def say(text: str) -> None:
    print(printable(text))


def note(text: str) -> None:
    """A remark for people, which stays out of a pipe."""
    print(printable(text), file=sys.stderr)


def as_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def shown(value: Any) -> str:
    """One value, or a mapping as `key=value` pairs."""
    if isinstance(value, Mapping):
        return " ".join(_pairs(value))
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, int) and not isinstance(value, bool):
        return f"{value:,}"
    return "" if value is None else _compact(value)


def _pairs(fields: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in fields.items():
        if isinstance(value, Mapping):
            yield from _pairs(value, f"{prefix}{key}.")
        elif value is not None:
            yield f"{prefix}{key}={_compact(value)}"


def _compact(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def size(count: float) -> str:
    power = min(4, max(0, int(count).bit_length() - 1) // 10)
    return f"{count / 1024**power:.1f} {'KMGT'[power - 1]}iB" if power else f"{count:.0f} B"


def duration(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f} {unit}"
    return f"{max(0, seconds):.0f} s"


def moment(seconds: float | None, precision: str = "seconds") -> str:
    return "never" if seconds is None else datetime.fromtimestamp(seconds, UTC).isoformat(timespec=precision)


def table(headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """One whole row a line, with numbers set to the right.

    Rich's own table would cut or wrap long names, and takes many seconds over 10,000 rows.
    """
    columns = []
    for heading, *values in zip(headings, *rows, strict=True):
        cells = [printable(shown(value)) for value in (heading, *values)]
        width = max(map(cell_len, cells))
        numeric = any(isinstance(v, int | float) for v in values)
        pads = [" " * (width - cell_len(cell)) for cell in cells]
        columns.append([p + c if numeric else c + p for c, p in zip(cells, pads, strict=True)])
    head, *lines = (_GAP.join(cells).rstrip() for cells in zip(*columns, strict=True))
    if head:
        Console().print(Text(head, "bold"), soft_wrap=True)
    for line in lines:
        print(line)
