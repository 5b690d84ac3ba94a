"""The commands that move one session, or its model, to and from a file."""

from pathlib import Path
from typing import Annotated

import typer

import gradwire
from gradwire.cli import bars, output, sessions
from gradwire.cli.options import AsJson, AtVersion, IfExists, Name, Url, WhenTaken
from gradwire.errors import AlreadyExists, Invalid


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
    with sessions.opened(url, name) as session, bars.transfer(name) as progress:
        session.save(file, version=version, progress=progress)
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
    with sessions.opened(url, name) as session, bars.transfer(name) as progress:
        session.save_model(folder, version=version, averaged=averaged, progress=progress)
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
        with sessions.making(name), bars.transfer(name) as progress:
            session = client.restore(name, file, if_exists=if_exists.value, progress=progress)
        sessions.report(session, as_json)
