"""The commands that make, change, copy and delete sessions."""

import fnmatch
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

import gradwire
from gradwire import _lazy
from gradwire.cli import bars, output, sessions, settings
from gradwire.cli.options import AsJson, Assignments, AtVersion, IfExists, Name, Url, WhenTaken
from gradwire.errors import Conflict, Invalid, NotFound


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
    given = settings.assigned(assignments, settings.read_files(files or []), {})
    if "parameters" in given:
        if model:
            raise Invalid("the settings hold parameters, and so does --model; give only one")
        from gradwire.cli.model import inline_parameters  # It loads NumPy.

        given["parameters"] = inline_parameters(given["parameters"], given.get("dtype", "float64"))
    elif model:
        given = _lazy.published.with_files(given, model[0])
        given["parameters"] = _lazy.published.read(model)
    with gradwire.Client(url) as client:
        with sessions.making(name), bars.transfer(name) as progress:
            session = client.create(name, if_exists=if_exists.value, progress=progress, **given)
        sessions.report(session, as_json)


def configure(name: Name, assignments: Assignments = None, as_json: AsJson = False, url: Url = None) -> None:
    """Change a session's settings, from its next step on."""
    if not assignments:
        raise typer.BadParameter("give at least one SETTING=VALUE, such as lr=0.01.")
    with sessions.opened(url, name) as session:
        status = session.status()
        changes = settings.assigned(assignments, {}, status["settings"])
        if status["script_lr"] is not None and "lr" in changes.get("optimizer", ()):
            changes = _as_scale(changes, status["script_lr"])
        session.configure(**changes)
        sessions.report(session, as_json)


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
    with sessions.opened(url, name) as source:
        changes = settings.assigned(assignments, {}, source.status()["settings"])
        with sessions.making(new_name):
            made = source.fork(new_name, version=version, if_exists=if_exists.value, **changes)
        sessions.report(made, as_json)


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


def _matching(client: gradwire.Client, given: str) -> dict[str, int]:
    """The version of each session that a name or a pattern stands for. A session's name is no pattern."""
    start = re.split(r"[*?\[]", given)[0]
    listed = {session["name"]: session["version"] for session in client.sessions(search=start or None)}
    names = [given] if given in listed else [name for name in listed if fnmatch.fnmatchcase(name, given)]
    if not names:
        raise NotFound(f"there is no session {given!r}")
    return {name: listed[name] for name in names}


def demo(
    seconds: Annotated[
        float, typer.Option(min=0, max=3600, help="How long to take; it pauses so that you can watch.")
    ] = 40,
    url: Url = None,
) -> None:
    """Train a small network with several optimizers and by federation, to watch on the dashboard."""
    from gradwire.cli.demo import run  # It loads NumPy.

    _lazy.asyncio.run(run(url, seconds))
