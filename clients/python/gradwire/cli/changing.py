"""The commands that make, change, copy and delete sessions."""

import asyncio
import fnmatch
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

import gradwire
from gradwire.cli import output, settings
from gradwire.cli.options import AsJson, Assignments, AtVersion, IfExists, Name, Url, WhenTaken
from gradwire.errors import AlreadyExists, Conflict, Invalid, NotFound


def _report(session: "gradwire.Session", as_json: bool) -> None:
    status = session.status()
    if as_json:
        return output.as_json(status)
    lr = status["settings"]["optimizer"]["lr"] if status["script_lr"] is None else status["script_lr"]
    return output.say(
        f"{session.name}: {status['optimizer']} at lr {output.shown(lr * status['settings']['lr_scale'])}, "
        f"{status['parameter_count']:,} parameters, version {status['version']:,}"
    )


def create(
    name: Name,
    assignments: Assignments = None,
    files: Annotated[
        list[Path] | None,
        typer.Option("--settings", "-s", help="A JSON, TOML or YAML file. It may be repeated."),
    ] = None,
    model: Annotated[
        list[Path] | None, typer.Option("--model", "-m", help="A model's folder, index or safetensors file.")
    ] = None,
    if_exists: IfExists = WhenTaken.error,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """Create a session from settings and a model's first parameters."""
    # NumPy would slow `--help` down.
    from gradwire import _published
    from gradwire.cli.model import inline_parameters

    given = settings.assigned(assignments, settings.read_files(files or []), {})
    if "parameters" in given:
        if model:
            raise Invalid("the settings hold parameters, and so does --model; give only one")
        given["parameters"] = inline_parameters(given["parameters"], given.get("dtype", "float64"))
    elif model:
        given = _published.with_files(given, model[0]) | {"parameters": _published.read(model)}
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
        status = session.status()
        changes = settings.assigned(assignments, {}, status["settings"])
        if status["script_lr"] is not None and "lr" in changes.get("optimizer", ()):
            changes = _as_scale(changes, status["script_lr"])
        session.configure(**changes)
        _report(session, as_json)


def _as_scale(changes: dict[str, Any], script_lr: float) -> dict[str, Any]:
    """The script would overrule a new rate, so its own rates are scaled instead."""
    optimizer = dict(changes["optimizer"])
    lr = optimizer.pop("lr")
    if isinstance(lr, bool) or not isinstance(lr, int | float) or lr < 0 or "lr_scale" in changes:
        raise Invalid("give either lr or lr_scale, as a number that is not negative")
    if not script_lr:
        raise Conflict("a script sets this session's rate, and its last was 0; set lr_scale instead")
    scale = lr / script_lr
    output.note(f"a script sets this session's rate, last to {script_lr:g}, so lr_scale becomes {scale:g}")
    return changes | {"optimizer": optimizer, "lr_scale": scale}


def fork(
    name: Name,
    new_name: Annotated[str, typer.Argument(help="The session to make.", show_default=False)],
    assignments: Assignments = None,
    version: AtVersion = None,
    if_exists: IfExists = WhenTaken.error,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """Copy a session, with any settings changed."""
    with gradwire.Client(url) as client:
        source = client.session(name)
        changes = settings.assigned(assignments, {}, source.status()["settings"])
        _report(source.fork(new_name, version=version, if_exists=if_exists.value, **changes), as_json)


def remove(
    names: Annotated[
        list[str], typer.Argument(help="Names, or patterns such as 'sweep-*'.", show_default=False)
    ],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    url: Url = None,
) -> None:
    """Delete sessions, with their history and tokens."""
    with gradwire.Client(url) as client:
        # All are looked up first, so that a mistyped name deletes nothing.
        versions = {name: version for given in names for name, version in _matching(client, given).items()}
        listed = ", ".join(f"{name!r} (version {version:,})" for name, version in versions.items())
        if not yes:
            if not sys.stdin.isatty():
                raise typer.BadParameter("there is no terminal to confirm on; pass --yes.")
            typer.confirm(f"Delete {listed} for good?", abort=True, err=True)
        for name in versions:
            with suppress(NotFound):  # It has expired, or been deleted, since.
                client.session(name).delete()
            output.say(f"deleted {name}")


def _matching(client: "gradwire.Client", given: str) -> dict[str, int]:
    """The version of each session that a name or a pattern stands for. A session's name is no pattern."""
    start = re.split(r"[*?\[]", given)[0]
    listed = {session["name"]: session["version"] for session in client.sessions(search=start or None)}
    names = [given] if given in listed else [name for name in listed if fnmatch.fnmatchcase(name, given)]
    if not names:
        raise NotFound(f"there is no session {given!r}")
    return {name: listed[name] for name in names}


def export(
    name: Name,
    file: Annotated[Path, typer.Argument(help="The safetensors file to write.", show_default=False)],
    version: AtVersion = None,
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
        client.session(name).save(file, version=version, progress=progress)
    output.say(f"wrote {file} ({output.size(file.stat().st_size)})")


def download(
    name: Name,
    folder: Annotated[Path, typer.Argument(help="A new or empty folder.", show_default=False)],
    version: AtVersion = None,
    averaged: Annotated[bool, typer.Option("--averaged", help="Take the averaged weights.")] = False,
    url: Url = None,
) -> None:
    """Save a session's model as a folder that from_pretrained loads."""
    if folder.exists() and any(folder.iterdir()):
        raise AlreadyExists(f"{folder} is not empty; give the model a folder of its own")
    with gradwire.Client(url) as client, output.transfer(name) as progress:
        client.session(name).save_model(folder, version=version, averaged=averaged, progress=progress)
    output.say(f"wrote {', '.join(sorted(file.name for file in folder.iterdir()))} in {folder}")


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
