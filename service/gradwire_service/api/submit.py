"""Turns a request into a command for the workers, and their reply into a response."""

from typing import Any

from fastapi import Response
from msgspec.structs import replace

from gradwire.dtypes import Tensor
from gradwire.errors import Invalid
from gradwire_service.http import access, admission, bodies, responses
from gradwire_service.http.request import HttpRequest
from gradwire_service.http.routing import NoQuery
from gradwire_workers.contract import VERBS, Command, Payload

_LONGEST_KEY = 255
_HEADERS_A_CHECKPOINT = 8


def idempotency_of(request: HttpRequest) -> tuple[str, int]:
    # The header is a quoted string by its draft standard, and a bare one by common use.
    key = request.header(b"idempotency-key").strip('"')
    sequence = request.header(b"idempotency-sequence") or "0"
    if len(key) > _LONGEST_KEY:
        raise Invalid(f"an Idempotency-Key has at most {_LONGEST_KEY} characters")
    if not (sequence.isascii() and sequence.isdecimal() and len(sequence) < 16):
        raise Invalid("Idempotency-Sequence must be a whole number of at most 15 digits")
    return key, int(sequence)


def command_of(request: HttpRequest, verb: str, **options: Any) -> Command:
    if not options and request.scope["query_string"]:
        request.query(NoQuery)
    command = Command(
        verb,
        request.session_name,
        *idempotency_of(request),
        minimal="return=minimal" in request.header(b"prefer"),
        limits=request.context.config.tensor_limits,
        **options,
    )
    if "state" in VERBS[verb].tensors:
        # A checkpoint lists each tensor's state too, and must go back in if the tensors themselves did.
        header_bytes = _HEADERS_A_CHECKPOINT * command.limits.header_bytes
        command.limits = replace(command.limits, header_bytes=header_bytes)
    if participant := request.participant:
        command.client = participant.client
        command.weight = participant.weight
        command.session_id = participant.session_id
    return command


async def run(request: HttpRequest, verb: str, **options: Any) -> Response:
    """Serves a request whose body is the verb's."""
    fleet = request.fleet
    command = command_of(request, verb, **options)
    staged: list[Payload] = []

    def stage(buffer: Tensor) -> Payload:
        staged.append(fleet.payload(command.session, buffer))
        return staged[0]

    try:
        body = await bodies.receive(request, VERBS[verb].tensors, stage)
        if command.client is not None:
            await access.confirm(request)
    except BaseException:
        for payload in staged:
            payload.release()
        raise
    command.from_json = not body.binary
    reply = await fleet.submit(command, staged[0])
    response = responses.render(reply, responses.wants_binary(request, body.binary), body.flat)
    if command.minimal:
        response.raw_headers.append((b"preference-applied", b"return=minimal"))
    return response


async def upload(request: HttpRequest, verb: str) -> Response:
    """Serves a site's request that may be as large as the model."""
    size = int(request.header(b"content-length") or 0)
    if not admission.LEAST_BYTES <= size <= request.context.config.body_bytes:
        return await run(request, verb)
    async with admission.limiter_for(request.session_name).entered(request.peer, size):
        return await run(request, verb)


async def ask(request: HttpRequest, verb: str, **options: Any) -> Response:
    """Serves a request that has no body, and whose reply has no tensors."""
    return responses.render(await request.fleet.submit(command_of(request, verb, **options)))


async def export(request: HttpRequest, verb: str, **options: Any) -> Response:
    """Serves a request for a checkpoint or a backup."""
    command = command_of(request, verb, **options)
    async with request.context.exports:
        reply = await request.fleet.export(command)
    return responses.render(reply, binary=True)
