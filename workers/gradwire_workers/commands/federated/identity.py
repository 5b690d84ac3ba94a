"""Which site a request speaks for."""

from typing import Any

from msgspec.structs import replace

from gradwire import codec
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


def claimed(fields: codec.Fields) -> str | None:
    """The client as deciding will read it, before anything else of the request has been checked."""
    try:
        return requests.OfSite.model_validate({"client": fields.get("client")}).client
    except ValueError:
        return None


def scoped(command: Command, client: str | None) -> Command:
    """The command with its idempotency key made the client's own: two clients may both choose "round-3"."""
    return replace(command, key=f"{client}\n{command.key}")
