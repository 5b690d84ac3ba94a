"""The `gradwire` command."""

import sys
from importlib.metadata import entry_points

import typer

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def _gradwire() -> None:
    """Optimization as a service."""


def main() -> None:
    for entry in entry_points(group="gradwire.commands"):
        if entry.name in sys.argv[1:2]:
            app.command(entry.name)(entry.load())
    app()
