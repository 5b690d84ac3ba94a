"""The `gradwire` command."""

import sys
from collections.abc import Sequence
from importlib.metadata import entry_points, version
from typing import Annotated, Any, NoReturn

import typer

from gradwire import errors
from gradwire.cli import backups, changing, looking, output, tokens, versions

_STATUSES: dict[type[errors.Error], int] = {
    errors.NotFound: 3,
    errors.Gone: 3,
    errors.Conflict: 4,
    errors.Unauthorized: 5,
    errors.Forbidden: 5,
    errors.Unavailable: 6,
    errors.Overloaded: 6,
}
_PANELS: dict[str, dict[str, Any]] = {
    "Look": {
        "ls": looking.ls,
        "show": looking.show,
        "history": looking.history,
        "evaluations": looking.evaluations,
        "events": looking.events,
        "versions": versions.versions,
        "workers": looking.workers,
        "storage": looking.storage,
    },
    "Change": {
        "create": changing.create,
        "set": changing.configure,
        "fork": changing.fork,
        "keep": versions.keep,
        "forget": versions.forget,
        "rewind": versions.rewind,
        "rm": changing.remove,
        "export": changing.export,
        "download": changing.download,
        "import": changing.restore,
        "backup": backups.backup,
        "restore": backups.restore,
        "token": tokens.token,
    },
}
_UsageError: Any = typer.BadParameter.__base__  # Typer exports only this subclass of it


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"gradwire {version('gradwire')}")
        raise typer.Exit


def _gradwire(
    context: typer.Context,
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Optimization as a service. GRADWIRE_URL names the server, and GRADWIRE_API_KEY holds its key."""
    if context.invoked_subcommand is None:
        typer.echo(context.get_help())


def _build() -> typer.Typer:
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.callback(invoke_without_command=True, context_settings={"help_option_names": ["-h", "--help"]})(
        _gradwire
    )
    run = {entry.name: entry.load() for entry in entry_points(group="gradwire.commands")}
    for panel, commands in {"Run": {**run, "demo": changing.demo}, **_PANELS}.items():
        for name, command in commands.items():
            app.command(name, rich_help_panel=panel)(command)
    return app


def _in_our_terms(detail: str) -> str:
    """The server's advice is for a caller of the HTTP API."""
    advice = detail.replace("pass if_exists=", "pass --if-exists=").replace(
        "or if_exists=", "or --if-exists="
    )
    return advice.replace("PUT /v1/sessions/NAME", "`gradwire create`")


def _fail(message: str, status: int = 1) -> NoReturn:
    print(f"gradwire: {output.printable(message)}", file=sys.stderr)
    sys.exit(status)


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        sys.exit(_build()(arguments, prog_name="gradwire", standalone_mode=False))
    except _UsageError as error:
        command = error.ctx.command_path if error.ctx else "gradwire"
        _fail(f"{error.format_message()} See `{command} --help`.", 2)
    except typer.Abort:
        _fail("cancelled")
    except errors.Error as error:
        _fail(
            _in_our_terms(error.detail),
            next((s for kind, s in _STATUSES.items() if isinstance(error, kind)), 1),
        )
    except ModuleNotFoundError as error:
        _fail(
            f"the server's packages are not installed ({error}); "
            "run `pip install '.[server]'` in gradwire's source folder"
        )
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
