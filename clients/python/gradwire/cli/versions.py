"""The commands for kept versions."""

from typing import Annotated

import typer

from gradwire.cli import output
from gradwire.cli.options import AsJson, AtVersion, Name, Url
from gradwire.cli.sessions import opened
from gradwire.errors import Conflict, Gone, Invalid

_UNDO_S = 24 * 3600

Label = Annotated[str, typer.Argument(help="Such as best.", show_default=False)]


def keep(
    name: Name,
    label: Label,
    version: AtVersion = None,
    ttl_s: Annotated[float | None, typer.Option(help="Seconds until the label expires.")] = None,
    url: Url = None,
) -> None:
    """Keep a version under a label. A label that is in use moves."""
    with opened(url, name) as session:
        kept = session.keep(label, version=version, ttl_s=ttl_s)
    output.say(f"{name}: version {kept:,} is kept as {label}")


def forget(name: Name, label: Label, url: Url = None) -> None:
    """Delete a label. Its version goes too, unless something else keeps it."""
    with opened(url, name) as session:
        session.forget(label)
    output.say(f"{name}: deleted the label {label}")


def versions(name: Name, as_json: AsJson = False, url: Url = None) -> None:
    """List a session's kept versions."""
    with opened(url, name) as session:
        kept = session.versions()
    if as_json:
        output.as_json(kept)
        return
    labels: dict[int, list[str]] = {}
    for label in kept["labels"]:
        until = f" (until {output.moment(label['expires'])})" if label["expires"] else ""
        labels.setdefault(label["version"], []).append(label["label"] + until)
    output.table(["VERSION", "LABELS"], ([v, ", ".join(labels.get(v, ()))] for v in kept["versions"]))
    output.note(f"the current version is {kept['version']:,}; the others hold {output.size(kept['bytes'])}")


def rewind(
    name: Name,
    version: Annotated[str, typer.Argument(help="A kept version, or its label.", show_default=False)],
    url: Url = None,
) -> None:
    """Make a kept version the present. The one that it replaces is kept for a day."""
    with opened(url, name) as session:
        undo = f"before-rewind-{session.status()['version']}"
        session.keep(undo, ttl_s=_UNDO_S)
        try:
            made = session.rewind(version)
        except Gone, Invalid, Conflict:
            session.forget(undo)
            raise
    output.say(f"{name}: version {made:,} is a copy of {version}; for a day, a rewind to {undo} undoes this")
