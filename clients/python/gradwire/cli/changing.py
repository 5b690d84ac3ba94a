"""The commands that make, change, copy and delete sessions."""

import asyncio
import sys
from pathlib import Path
from typing import Annotated

import typer

import gradwire
from gradwire.cli import output, settings
from gradwire.cli.options import AsJson, Assignments, IfExists, Name, Url, WhenTaken
from gradwire.errors import AlreadyExists, Invalid


def _report(session: "gradwire.Session", as_json: bool) -> None:
    status = session.status()
    if as_json:
        return output.as_json(status)
    return output.say(
        f"{session.name}: {status['optimizer']} at lr {output.shown(status['settings']['optimizer']['lr'])}, "
        f"{status['parameter_count']:,} parameters, version {status['version']:,}"
    )


def create(
    name: Name,
    assignments: Assignments = None,
    files: Annotated[
        list[Path] | None, typer.Option("--settings", "-s", help="A JSON or TOML file. It may be repeated.")
    ] = None,
    model: Annotated[
        list[Path] | None, typer.Option("--model", "-m", help="A safetensors file. Repeat it for each shard.")
    ] = None,
    if_exists: IfExists = WhenTaken.error,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """Create a session from settings and a model's first parameters."""
    from gradwire.cli.model import inline_parameters, read_model  # NumPy would slow `--help` down

    given = settings.assigned(assignments, settings.read_files(files or []), {})
    if "parameters" in given:
        if model:
            raise Invalid("the settings hold parameters, and so does --model; give only one")
        given["parameters"] = inline_parameters(given["parameters"], given.get("dtype", "float64"))
    elif model:
        given["parameters"] = read_model(model)
    with gradwire.Client(url) as client:
        with output.transfer(name) as progress:
            session = client.create(name, if_exists=if_exists.value, progress=progress, **given)
        _report(session, as_json)


def configure(name: Name, assignments: Assignments = None, as_json: AsJson = False, url: Url = None) -> None:
    """Change a session's settings, from its next step on."""
    if not assignments:
        raise typer.BadParameter("give at least one SETTING=VALUE, such as lr=0.01.")
    with gradwire.Client(url) as client:
        session = client.session(name)
        session.configure(**settings.assigned(assignments, {}, session.status()["settings"]))
        _report(session, as_json)


def fork(
    name: Name,
    new_name: Annotated[str, typer.Argument(help="The session to make.", show_default=False)],
    assignments: Assignments = None,
    if_exists: IfExists = WhenTaken.error,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """Copy a session, with any settings changed."""
    with gradwire.Client(url) as client:
        source = client.session(name)
        changes = settings.assigned(assignments, {}, source.status()["settings"])
        _report(source.fork(new_name, if_exists=if_exists.value, **changes), as_json)


def remove(
    names: Annotated[list[str], typer.Argument(help="The sessions.", show_default=False)],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    url: Url = None,
) -> None:
    """Delete sessions, with their history and tokens."""
    with gradwire.Client(url) as client:
        sessions = [client.session(name) for name in dict.fromkeys(names)]
        # All are looked up first, so that a mistyped name deletes nothing.
        listed = ", ".join(f"{s.name!r} (version {s.status()['version']:,})" for s in sessions)
        if not yes:
            if not sys.stdin.isatty():
                raise typer.BadParameter("there is no terminal to confirm on; pass --yes.")
            typer.confirm(f"Delete {listed} for good?", abort=True, err=True)
        for session in sessions:
            session.delete()
            output.say(f"deleted {session.name}")


def export(
    name: Name,
    file: Annotated[Path, typer.Argument(help="The safetensors file to write.", show_default=False)],
    force: Annotated[bool, typer.Option("--force", "-f", help="Overwrite the file.")] = False,
    url: Url = None,
) -> None:
    """Save a session's checkpoint: its parameters, optimizer state and settings."""
    if file.exists() and not file.is_file():
        raise Invalid(f"{file} is not a regular file; name one, such as run.safetensors")
    if not file.parent.is_dir():
        raise Invalid(f"there is no folder {file.parent}")
    if file.exists() and not force:
        raise AlreadyExists(f"{file} exists; pass --force to overwrite it")
    with gradwire.Client(url) as client, output.transfer(name) as progress:
        client.session(name).save(file, progress=progress)
    output.say(f"wrote {file} ({output.size(file.stat().st_size)})")


def restore(
    name: Name,
    file: Annotated[
        Path, typer.Argument(help="What `export` wrote.", exists=True, dir_okay=False, show_default=False)
    ],
    if_exists: IfExists = WhenTaken.error,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """Create a session from a checkpoint."""
    with gradwire.Client(url) as client:
        with output.transfer(name) as progress:
            session = client.restore(name, file, if_exists=if_exists.value, progress=progress)
        _report(session, as_json)


def demo(
    seconds: Annotated[
        float, typer.Option(min=0, max=3600, help="How long to take; it pauses so that you can watch.")
    ] = 40,
    url: Url = None,
) -> None:
    """Train a small network with several optimizers and by federation, to watch on the dashboard."""
    from gradwire.cli.demo import run

    asyncio.run(run(url, seconds))
