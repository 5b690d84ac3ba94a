"""The `gradwire` command."""

import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated, Any, NoReturn

import typer

from gradwire import _lazy, errors
from gradwire.cli import output

_STATUSES: dict[type[errors.Error], int] = {
    errors.NotFound: 3,
    errors.Gone: 3,
    errors.Conflict: 4,
    errors.Unauthorized: 5,
    errors.Forbidden: 5,
    errors.Unavailable: 6,
    errors.Overloaded: 6,
}
# Each command's panel in the help, module and function. Only the one that runs is imported.
_COMMANDS = {
    "demo": ("Run", "changing", "demo"),
    "ls": ("Look", "looking", "ls"),
    "show": ("Look", "looking", "show"),
    "history": ("Look", "looking", "history"),
    "evaluations": ("Look", "looking", "evaluations"),
    "events": ("Look", "looking", "events"),
    "versions": ("Look", "versions", "versions"),
    "workers": ("Look", "looking", "workers"),
    "storage": ("Look", "looking", "storage"),
    "create": ("Change", "changing", "create"),
    "set": ("Change", "changing", "configure"),
    "fork": ("Change", "changing", "fork"),
    "keep": ("Change", "versions", "keep"),
    "forget": ("Change", "versions", "forget"),
    "rewind": ("Change", "versions", "rewind"),
    "rm": ("Change", "changing", "remove"),
    "export": ("Change", "files", "export"),
    "download": ("Change", "files", "download"),
    "import": ("Change", "files", "restore"),
    "backup": ("Change", "backups", "backup"),
    "restore": ("Change", "backups", "restore"),
    "token": ("Change", "tokens", "token"),
}
_UsageError: Any = typer.BadParameter.__base__  # Typer exports only this subclass of it


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"gradwire {_lazy.metadata.version('gradwire')}")
        raise typer.Exit


def _gradwire(
    context: typer.Context,
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Optimization as a service. GRADWIRE_URL names the server, and GRADWIRE_API_KEY holds its key."""
    if context.invoked_subcommand is None:
        typer.echo(context.get_help())


def _build(first_argument: str) -> typer.Typer:
    """The program with only the command that is named, or else with all, to list or to suggest them."""
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    help_flags = {"help_option_names": ["-h", "--help"]}
    app.callback(invoke_without_command=True, context_settings=help_flags)(_gradwire)
    if first_argument in _COMMANDS:
        _add(app, first_argument)
        return app
    for entry in _lazy.metadata.entry_points(group="gradwire.commands"):
        app.command(entry.name, rich_help_panel="Run")(entry.load())
    for name in _COMMANDS:
        _add(app, name)
    return app


def _add(app: typer.Typer, name: str) -> None:
    panel, module, function = _COMMANDS[name]
    app.command(name, rich_help_panel=panel)(getattr(import_module(f"gradwire.cli.{module}"), function))


def _fail(message: str, status: int = 1) -> NoReturn:
    print(f"gradwire: {output.printable(message)}", file=sys.stderr)
    sys.exit(status)


def main(arguments: Sequence[str] | None = None) -> None:
    given = sys.argv[1:] if arguments is None else arguments
    try:
        app = _build(given[0] if given else "")
        sys.exit(app(arguments, prog_name="gradwire", standalone_mode=False))
    except _UsageError as error:
        command = error.ctx.command_path if error.ctx else "gradwire"
        _fail(f"{error.format_message()} See `{command} --help`.", 2)
    except typer.Abort:
        _fail("cancelled")
    except errors.Error as error:
        statuses = (status for kind, status in _STATUSES.items() if isinstance(error, kind))
        _fail(error.detail, next(statuses, 1))
    except ModuleNotFoundError as error:
        _fail(
            f"the server's packages are not installed ({error}); "
            "run `pip install '.[server]'` in gradwire's source folder"
        )
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
