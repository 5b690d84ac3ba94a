"""Which site a request speaks for."""

from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from gradwire import codec
from gradwire.dtypes import Tensor
from gradwire.errors import Forbidden, Invalid
from gradwire_workers.commands import requests
from gradwire_workers.commands.decision import Request
from gradwire_workers.commands.messages import Command
from gradwire_workers.runtime.schema import quoted


def named_or_proven(request: Request[Any]) -> str | None:
    named: str | None = request.fields.client
    proven = request.command.client
    if proven is not None and named not in (None, proven):
        raise Forbidden(f"this token contributes as {quoted(proven)}, not as {quoted(named)}")
    return proven or named


def required(request: Request[Any]) -> str:
    if client := named_or_proven(request):
        return client
    raise Invalid('client is required: any name that tells this client from the others, as in "client": "a"')


def claimed(command: Command, body: Tensor) -> str | None:
    """The client as deciding will read it, before anything else of the request has been checked."""
    if command.client is not None or codec.header_size(body) > command.limits.header_bytes:
        return command.client
    with suppress(ValueError, Invalid):
        return requests.OfSite.model_validate({"client": codec.decode(body)[0].get("client")}).client
    return None


def scoped(command: Command, body: Tensor) -> Command:
    """The command with its idempotency key made the client's own: two clients may both choose "round-3"."""
    return replace(command, key=f"{claimed(command, body)}\n{command.key}")
