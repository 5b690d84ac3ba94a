"""Steps, and reading and setting parameters."""

import asyncio
from contextlib import suppress

from fastapi import Response
from pydantic import Field

from gradwire.errors import Forbidden, Invalid
from gradwire_service.api import schemas, submit
from gradwire_service.http import responses
from gradwire_service.http.budget import Hold
from gradwire_service.http.request import HttpRequest
from gradwire_service.http.routing import route
from gradwire_workers.contract import VERBS, Count, FloatName, Reply, Version
from gradwire_workers.runtime.schema import Model

_LONGEST_WAIT_S = 300


class Waiting(Model):
    after: int | None = Field(None, ge=-1, description="Wait for a version above this one.")
    wait: float = Field(30, ge=0, description=f"Seconds to wait with `after`; cut to {_LONGEST_WAIT_S}.")
    dtype: FloatName | None = Field(None, description="The dtype of the reply's float tensors.")
    version: Version | None = Field(None, description="Read this kept version, or the one with this label.")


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

    With `after`, waits for a later version, and answers 204 if none came.
    """
    query = request.query(Waiting)
    reads = request.fleet.reads
    name = request.session_name
    if query.version is not None:
        reply = await _read_past(request, query)
    elif query.after is None:
        reply = await reads.current(name, query.dtype)
    elif later := await _wait(request, query.after, query):
        reply = later
    else:
        return Response(status_code=204)
    return await responses.render(reply, responses.wants_binary(request, False))


async def _read_past(request: HttpRequest, query: Waiting) -> Reply:
    if request.participant:  # Two versions in a row would show it a round that it had no part in.
        raise Forbidden("a token reads only the current version")
    if query.after is not None:
        raise Invalid("give either version or after")
    command = submit.command_of(request, "read", version=query.version, fields={"dtype": query.dtype})
    async with request.context.exports:
        return await request.fleet.submit(command)


async def _wait(request: HttpRequest, after: int, query: Waiting) -> Reply | None:
    """Holds one of the places for polls, until the wait ends or the client hangs up."""
    place = Hold(request.context.polls)
    place.owner = request.participant
    wait_s = min(query.wait, _LONGEST_WAIT_S)
    hung_up = asyncio.create_task(request.until_disconnected())
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(None) as patience:

                def give_up(_: object) -> None:
                    with suppress(RuntimeError):  # The wait has ended by itself.
                        patience.reschedule(0)

                hung_up.add_done_callback(give_up)
                await place.take(1 if wait_s else 0)
                return await request.fleet.reads.after(request.session_name, query.dtype, after, wait_s)
        return None
    finally:
        hung_up.cancel()
        place.release()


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
