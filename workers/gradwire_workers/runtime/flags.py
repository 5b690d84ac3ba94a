"""The command-line flags that `serve` and `worker` share, and how both run."""

import re
import sys
from collections.abc import Coroutine
from enum import StrEnum
from typing import Annotated, Any

import typer

from gradwire.errors import Error


class Level(StrEnum):
    disk = "disk"
    replica = "replica"
    memory = "memory"


class Verbosity(StrEnum):
    debug = "debug"
    info = "info"
    warning = "warning"
    error = "error"


def flag(name: str, text: str, **options: Any) -> Any:
    """`--some-flag`, which is also the variable `GRADWIRE_SOME_FLAG`."""
    return typer.Option(
        f"--{name}", envvar=f"GRADWIRE_{name.upper().replace('-', '_')}", help=text, **options
    )


def size(text: str | int) -> int:
    """Bytes, from such as `4096`, `512MB` or `1.5 GiB`."""
    found = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", str(text), re.IGNORECASE)
    if not found:
        raise typer.BadParameter(f"{text!r} is not a size such as 512MiB or 8GB")
    number, unit, binary = found.groups()
    return int(float(number) * (1024 if binary else 1000) ** " kmgt".index((unit or " ").lower()))


REDIS_URL = "redis://, rediss://, unix:// or redis+sentinel://HOST:PORT,.../MASTER. A Cluster is detected."
Durability = Annotated[Level, flag("durability", "Where a write is before it is acknowledged.")]
Replicas = Annotated[
    int | None, flag("replicas", "Replicas that must confirm a write. Default: all present at start.", min=0)
]
Blobs = Annotated[
    str | None,
    flag(
        "blobs",
        "Where large bodies go: redis, a folder, or s3://BUCKET/PREFIX. "
        "Default: redis with --redis-url, else blobs/ in the data folder.",
    ),
]
Device = Annotated[str, flag("device", "auto, cuda[:N], numba or numpy.")]
Memory = Annotated[
    int | None,
    flag(
        "memory",
        "For resident sessions. Default: 1/4 of RAM, or 2/3 of the GPU.",
        parser=size,
        metavar="SIZE",
    ),
]
LogLevel = Annotated[Verbosity, flag("log-level", "`debug` adds a line for each request.")]


def run(main: Coroutine[Any, Any, None]) -> None:
    """Runs a server's coroutine. A refusal to start is one line and exit status 1."""
    import uvloop

    try:
        uvloop.run(main)
    except Error as error:
        print(f"gradwire: {error.detail}", file=sys.stderr)
        raise typer.Exit(1) from None
