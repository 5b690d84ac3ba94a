"""Reaching the session that a command names, with advice in the command line's terms and not the API's."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import gradwire
from gradwire.cli import output
from gradwire.errors import AlreadyExists, Forbidden, NotFound


@contextmanager
def opened(url: str | None, name: str) -> Iterator[gradwire.Session]:
    with gradwire.Client(url) as client:
        try:
            yield client.session(name)
        except NotFound:
            if _lacks(client, name):  # A missing label, token or route has the same code.
                raise missing(name) from None
            raise


def missing(name: str) -> NotFound:
    return NotFound(f"there is no session {name!r}; make it with `gradwire create`")


def _lacks(client: gradwire.Client, name: str) -> bool:
    with suppress(Forbidden):  # A token cannot list sessions, and lasts only as long as its own.
        return all(session["name"] != name for session in client.sessions(search=name))
    return False


@contextmanager
def making(name: str) -> Iterator[None]:
    """Around a call that takes `--if-exists`."""
    try:
        yield
    except AlreadyExists as error:
        if "version" in error.extra:  # Without it, `keep` was given and the two sessions differ.
            raise taken(name, error.extra["version"]) from None
        raise


def taken(name: str, version: int) -> AlreadyExists:
    return AlreadyExists(
        f"session {name!r} exists, at version {version}; "
        "pass --if-exists=keep to go on with it, or --if-exists=replace to start afresh"
    )


def report(session: gradwire.Session, as_json: bool) -> None:
    status = session.status()
    if as_json:
        output.as_json(status)
        return
    lr = status["settings"]["optimizer"]["lr"] if status["script_lr"] is None else status["script_lr"]
    output.say(
        f"{session.name}: {status['optimizer']} at lr {output.shown(lr * status['settings']['lr_scale'])}, "
        f"{status['parameter_count']:,} parameters, version {status['version']:,}"
    )
