"""`gradwire backup` and `gradwire restore`: a folder with a file for each session, and a manifest."""

import hashlib
from pathlib import Path
from typing import Annotated

import msgspec
import typer

import gradwire
from gradwire import _files
from gradwire.cli import bars, output, sessions
from gradwire.cli.options import IfExists, Url, WhenTaken
from gradwire.errors import AlreadyExists, Damaged, Error, Invalid, NotFound, TooLarge

_MANIFEST = "manifest.json"

Names = Annotated[list[str] | None, typer.Argument(help="Only these sessions.", show_default=False)]


class _Saved(msgspec.Struct):
    name: str
    file: Annotated[str, msgspec.Meta(pattern=r"^[\w-]+\.safetensors$")]
    sha256: str


class _Manifest(msgspec.Struct):
    """It is written last, so a folder without one is a backup that did not finish."""

    sessions: list[_Saved]


def backup(
    folder: Annotated[Path, typer.Argument(help="A new or empty folder.", show_default=False)],
    names: Names = None,
    labelled_only: Annotated[
        bool, typer.Option("--labelled-only", help="Leave out the kept versions that have no label.")
    ] = False,
    url: Url = None,
) -> None:
    """Save every session, with its history, tokens, kept versions and open round, while it trains."""
    if folder.exists() and any(folder.iterdir()):
        raise AlreadyExists(f"{folder} is not empty; give each backup a folder of its own")
    saved: list[_Saved] = []
    left_out = []
    with gradwire.Client(url) as client:
        chosen = list(dict.fromkeys(names or (session["name"] for session in client.sessions())))
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for number, name in enumerate(chosen):
            path = folder / f"{number}.safetensors"
            try:
                with bars.transfer(name) as progress:
                    client.session(name).backup(path, labelled_only=labelled_only, progress=progress)
                saved.append(_Saved(name, path.name, _sha256(path)))
            except NotFound:
                if names:  # Otherwise it was listed, and has been deleted since.
                    raise sessions.missing(name) from None
            except (Damaged, TooLarge) as error:  # It must not cost the others their backup.
                left_out.append(f"{name!r}: {error.detail}")
    with _files.replacing(folder / _MANIFEST) as manifest:
        manifest.write(msgspec.json.format(msgspec.json.encode(_Manifest(saved))))
    output.say(f"saved {len(saved)} session(s) in {folder}")
    if left_out:
        raise Error(f"these sessions were left out. {'. '.join(left_out)}")


def restore(
    folder: Annotated[Path, typer.Argument(help="What `backup` wrote.", show_default=False)],
    names: Names = None,
    if_exists: IfExists = WhenTaken.error,
    url: Url = None,
) -> None:
    """Create the sessions of a backup. It checks all the files and names before it changes anything."""
    chosen = _chosen(folder, names)
    for saved in chosen:
        path = folder / saved.file
        if not path.is_file() or _sha256(path) != saved.sha256:
            raise Invalid(
                f"the backup is incomplete or damaged: {path}, of {saved.name!r}, is not as it was saved"
            )
    with gradwire.Client(url) as client:
        versions = {session["name"]: session["version"] for session in client.sessions()}
        taken = versions.keys() & {saved.name for saved in chosen}
        if taken and if_exists is WhenTaken.error:
            raise sessions.taken(min(taken), versions[min(taken)])
        if if_exists is WhenTaken.keep:
            chosen = [saved for saved in chosen if saved.name not in taken]
        for saved in chosen:
            with sessions.making(saved.name), bars.transfer(saved.name) as progress:
                client.restore_backup(
                    saved.name, folder / saved.file, if_exists=if_exists.value, progress=progress
                )
    output.say(f"restored {len(chosen)} session(s)")


def _chosen(folder: Path, names: list[str] | None) -> list[_Saved]:
    if not (folder / _MANIFEST).is_file():
        raise Invalid(f"{folder} has no {_MANIFEST}, so it is not a backup, or one that did not finish")
    try:
        listed = msgspec.json.decode((folder / _MANIFEST).read_bytes(), type=_Manifest).sessions
    except msgspec.DecodeError as error:
        raise Invalid(f"the backup is damaged: {folder / _MANIFEST}: {error}") from None
    if unknown := set(names or ()) - {saved.name for saved in listed}:
        raise NotFound(f"the backup has no session {min(unknown)!r}")
    return [saved for saved in listed if not names or saved.name in names]


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
