"""Steps, and reading and setting parameters."""

import asyncio
from contextlib import suppress

from fastapi import Request, Response
from pydantic import Field

from gradwire_service.api import schemas, submit
from gradwire_service.http import responses
from gradwire_service.http.budget import Hold
from gradwire_service.http.routing import (
    connection_of,
    context_of,
    fleet_of,
    has_room,
    query_of,
    route,
    session_of,
)
from gradwire_workers.contract import VERBS, Count, FloatName, Reply
from gradwire_workers.runtime.schema import Model

_LONGEST_WAIT_S = 300


class Waiting(Model):
    after: int | None = Field(None, ge=-1, description="Wait for a version above this one.")
    wait: float = Field(30, ge=0, description=f"Seconds to wait with `after`; cut to {_LONGEST_WAIT_S}.")
    dtype: FloatName | None = Field(None, description="The dtype of the reply's float tensors.")


class Setting(Model):
    """Fields of the body, for a file that is sent as it is."""

    add: bool | None = None
    base_version: Count | None = None


@route("POST", "/v1/sessions/{name}/step", {200: schemas.Stepped}, body=VERBS["step"])
async def step(request: Request) -> Response:
    """Apply gradients

    Returns the tensors that were stepped, once the step is durable.
    """
    return await submit.run(request, "step")


@route("GET", "/v1/sessions/{name}/parameters", {200: schemas.Read, 204: None}, query=Waiting)
async def get_parameters(request: Request) -> Response:
    """Read all parameters

    With `after`, waits for a later version, and answers 204 if none came.
    """
    query = query_of(request, Waiting)
    reads = fleet_of(request).reads
    name = session_of(request)
    if query.after is None:
        reply = await reads.current(name, query.dtype)
    elif later := await _wait(request, query.after, query):
        reply = later
    else:
        return Response(status_code=204)
    return await responses.render(reply, responses.wants_binary(request, False))


async def _wait(request: Request, after: int, query: Waiting) -> Reply | None:
    """Holds one of the places for polls, until the wait ends or the client hangs up."""
    connection = connection_of(request)
    place = Hold(context_of(request).polls)
    place.owner = connection.hold.owner
    wait_s = min(query.wait, _LONGEST_WAIT_S)
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(0 if connection.transport.is_closing() else None) as patience:
                connection.when_lost = lambda: None if patience.expired() else patience.reschedule(0)
                await place.take(1 if wait_s else 0)
                return await fleet_of(request).reads.after(session_of(request), query.dtype, after, wait_s)
        return None
    finally:
        connection.when_lost = None
        place.release()


@route(
    "PUT",
    "/v1/sessions/{name}/parameters",
    {200: schemas.Written},
    body=VERBS["set_parameters"],
    query=Setting,
)
async def set_parameters(request: Request) -> Response:
    """Set parameters

    The optimizer's state is kept. A model's own safetensors file can be sent as it is.
    """
    fields = query_of(request, Setting).model_dump(exclude_none=True)
    return await submit.run(request, "set_parameters", fields=fields)


@route("POST", "/v1/sessions/{name}/read", {200: schemas.Read}, body=VERBS["read"])
async def read(request: Request) -> Response:
    """Read chosen tensors or rows"""
    response = await submit.run(request, "read")
    if not has_room(request, response):
        raise context_of(request).memory.refusal()
    return response
