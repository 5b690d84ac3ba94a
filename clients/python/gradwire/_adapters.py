"""What the adapters share: taking a session's name, and noticing another writer."""

import weakref
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal, get_args

from gradwire.client import Client, Session
from gradwire.errors import AlreadyExists, Conflict, Invalid, NotFound, Stale
from gradwire.parameters import Parameters

type IfExists = Literal["error", "resume", "keep", "replace"]

_AFRESH = 'if_exists="replace" starts afresh'
_NO_ROUNDS = "these steps would move the model without waiting for a round. A site uses session.rounds()"


def check_arguments(client: object, settings: Mapping[str, Any], derived: Collection[str] = ()) -> None:
    """`derived` are the settings that the adapter makes itself."""
    if client is not None and not isinstance(client, Client):
        raise Invalid(
            f"client is a gradwire.Client, as in client=gradwire.Client(url), not a {type(client).__name__}"
        )
    if settings.get("federation") is not None:
        raise Invalid(f"federation cannot be given here: {_NO_ROUNDS}")
    if own := settings.keys() & {"parameters", *derived}:
        raise Invalid(f"{min(own)} comes from the optimizer, and cannot be given too")
    if foreign := settings.keys() & {"key", "progress"}:  # The SDK would take these for its own keywords.
        raise Invalid(f"{min(foreign)!r} is not a setting")


def default_client(owner: object) -> Client:
    """A client of `GRADWIRE_URL`, which is closed once its `owner` is gone."""
    client = Client()
    weakref.finalize(owner, client.close)
    return client


def require_unfederated(status: Mapping[str, Any]) -> None:
    if status["mode"] is not None:
        raise Invalid(f"session {status['name']!r} is federated: {_NO_ROUNDS}")


def resumable(session: Session, if_exists: IfExists, rule: str) -> dict[str, Any] | None:
    """The status of the session to go on with, or None if one is to be created. "keep" is "resume"."""
    if if_exists not in get_args(IfExists.__value__):
        raise Invalid(f'if_exists is "error", "resume" or "replace", not {if_exists!r}')
    if if_exists == "replace":
        return None
    try:
        status = session.status()
    except NotFound:
        return None
    if if_exists == "error":
        raise AlreadyExists(
            f'session {session.name!r} exists, at step {status["step"]}. if_exists="resume" goes on '
            f"from its weights and optimizer state; {_AFRESH}",
            version=status["version"],
        )
    require_unfederated(status)
    theirs = status["settings"]["optimizer"]["name"]
    if theirs != rule.lower():
        raise Conflict(f"session {session.name!r} runs {theirs}, so {rule} cannot resume it; {_AFRESH}")
    return status


def when_taken(if_exists: IfExists) -> Literal["error", "replace"]:
    """The choice for creating a session that was not resumable. Another script may have made it since."""
    return "replace" if if_exists == "replace" else "error"


def require_tensors(status: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]]) -> None:
    for name, shape in shapes.items():
        if name not in status["tensors"] or tuple(status["tensors"][name]["shape"]) != shape:
            raise Conflict(
                f"session {status['name']!r} has no tensor {name!r} of shape {list(shape)}, "
                f"so it belongs to another model; {_AFRESH}"
            )


class Outdated:
    """The tensors that another writer may have stepped since this one last read them whole.

    With `max_staleness` a step is accepted after others' steps, and its reply holds only its own tensors.
    """

    def __init__(self) -> None:
        self._names: set[str] = set()

    def note_step(self, base_version: int, reply: Parameters, names: Collection[str]) -> None:
        if reply.version > base_version + 1:
            self._names = set(names)
        if self._names:
            self._names -= reply.keys() - reply.rows.keys()

    def clear(self) -> None:
        self._names.clear()

    def refuse(self, overwritten: Collection[str], version: int) -> None:
        """Raises if storing these local tensors would erase another writer's steps."""
        if not self._names.isdisjoint(overwritten):
            raise Stale("", version=version)


@contextmanager
def sole_writer(session: Session, version: int, remedy: str) -> Iterator[None]:
    """Explains a refused `base_version` in the adapter's terms."""
    try:
        yield
    except Stale as error:
        raise Stale(
            f"session {session.name!r} is no longer as this optimizer left it at version {version}: another "
            f"writer moved or replaced it, or the answer to a step was lost. Nothing was applied. {remedy}",
            version=error.version,
        ) from None
