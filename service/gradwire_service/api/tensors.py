"""Steps, and reading and setting parameters."""

from functools import partial

from fastapi import Response
from pydantic import Field

from gradwire.errors import Forbidden, Invalid
from gradwire_service.api import schemas, submit, waiting
from gradwire_service.http import responses
from gradwire_service.http.request import HttpRequest
from gradwire_service.http.routing import route
from gradwire_workers.contract import VERBS, Averaged, Count, FloatName, Reply, Version
from gradwire_workers.runtime.schema import Model


class Waiting(waiting.ForTurn):
    after: int | None = Field(None, ge=-1, description="Wait for a version above this one.")
    until_version: Count | None = Field(None, description="As for the status.")
    dtype: FloatName | None = Field(None, description="The dtype of the reply's float tensors.")
    version: Version | None = Field(None, description="Read this kept version, or the one with this label.")
    averaged: Averaged = False


class Setting(Model):
    """Fields of the body, for a file that is sent as it is."""

    add: bool | None = None
    base_version: Count | None = None


@route("POST", "/v1/sessions/{name}/step", {200: schemas.Stepped}, body=VERBS["step"])
async def step(request: HttpRequest) -> Response:
    """Apply gradients

    Returns the tensors that were stepped, once the step is durable.
    """
    return await submit.run(request, "step")


@route("GET", "/v1/sessions/{name}/parameters", {200: schemas.Read, 204: None}, query=Waiting)
async def get_parameters(request: HttpRequest) -> Response:
    """Read all parameters

    With `after`, waits for a later version, and with `turn` for another turn. It answers 204 if none came.
    """
    query = request.query(Waiting)
    reads = request.fleet.reads
    name = request.session_name
    if sum(given is not None for given in (query.version, query.after, query.turn)) > 1:
        raise Invalid("give either version, after or turn")
    if query.averaged and request.participant:  # With the current version, it would give away the last.
        raise Forbidden("a token reads only the current version, and no average")
    if request.participant and request.participant.is_round_idle:
        # A worker answers reads for all at once, so it is the status that starts the round's clock.
        fields = {"until_version": query.until_version}
        await request.fleet.submit(submit.command_of(request, "status", fields=fields))
    reply = None
    if query.version is not None:
        reply = await _read_past(request, query)
    elif query.after is not None:
        later = partial(reads.after, name, query.dtype, query.after, averaged=query.averaged)
        reply = await waiting.poll(request, query.wait, later)
    elif await waiting.past_turn(request, query):
        reply = await reads.current(name, query.dtype, query.averaged)
    if reply is None:
        return Response(status_code=204)
    return responses.render(reply, responses.wants_binary(request, False))


async def _read_past(request: HttpRequest, query: Waiting) -> Reply:
    if request.participant:  # Two versions in a row would show it a round that it had no part in.
        raise Forbidden("a token reads only the current version")
    fields = {"dtype": query.dtype, "averaged": query.averaged}
    command = submit.command_of(request, "read", version=query.version, fields=fields)
    async with request.context.exports:
        return await request.fleet.submit(command)


@route(
    "PUT",
    "/v1/sessions/{name}/parameters",
    {200: schemas.Written},
    body=VERBS["set_parameters"],
    query=Setting,
)
async def set_parameters(request: HttpRequest) -> Response:
    """Set parameters

    The optimizer's state is kept. A model's own safetensors file can be sent as it is.
    """
    fields = request.query(Setting).model_dump(exclude_none=True)
    return await submit.run(request, "set_parameters", fields=fields)


@route("POST", "/v1/sessions/{name}/read", {200: schemas.Read}, body=VERBS["read"])
async def read(request: HttpRequest) -> Response:
    """Read chosen tensors or rows"""
    response = await submit.run(request, "read")
    if not responses.has_room(request, response):
        raise request.context.memory.refusal()
    return response
