"""What the torch and JAX adapters share: taking a session's name, and noticing another writer."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal, TypeAlias, get_args

from gradwire.client import Session
from gradwire.errors import AlreadyExists, Conflict, Invalid, NotFound, Stale

IfExists: TypeAlias = Literal["error", "resume", "keep", "replace"]

_AFRESH = 'if_exists="replace" starts afresh'


def resumable(session: Session, if_exists: IfExists, rule: str) -> dict[str, Any] | None:
    """The status of the session to go on with, or None if one is to be created. "keep" is "resume"."""
    if if_exists not in get_args(IfExists):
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
    if (theirs := status["settings"]["optimizer"]["name"]) != rule.lower():
        raise Conflict(f"session {session.name!r} runs {theirs}, so {rule} cannot resume it; {_AFRESH}")
    return status


def require_tensors(status: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]]) -> None:
    for name, shape in shapes.items():
        if name not in status["tensors"] or tuple(status["tensors"][name]["shape"]) != shape:
            raise Conflict(
                f"session {status['name']!r} has no tensor {name!r} of shape {list(shape)}, "
                f"so it belongs to another model; {_AFRESH}"
            )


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
