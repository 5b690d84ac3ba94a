"""The arguments and options that several commands take."""

from enum import Enum
from typing import Annotated

import typer


class WhenTaken(Enum):
    error = "error"
    keep = "keep"
    replace = "replace"


Name = Annotated[str, typer.Argument(help="The session.", show_default=False)]
Url = Annotated[
    str | None,
    typer.Option("--url", envvar="GRADWIRE_URL", help="The server. Default: http://127.0.0.1:8750."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
AtVersion = Annotated[
    str | None, typer.Option(help="A kept version, or its label. Default: the current one.")
]
IfExists = Annotated[WhenTaken, typer.Option(help="What to do when the new name is taken.")]
Assignments = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[SETTING=VALUE]...", help="Such as lr=0.01, optimizer.betas=[0.9,0.95] or clip=null."
    ),
]
