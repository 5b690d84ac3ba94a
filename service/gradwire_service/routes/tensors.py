"""Steps, and reading and setting parameters."""

from fastapi import Request, Response
from pydantic import Field

from gradwire_service import commands, replies, responses
from gradwire_service.routing import fleet_of, query_of, route, session_of
from gradwire_workers.contract import VERBS, Count, FloatName
from gradwire_workers.schema import Model

_LONGEST_WAIT_S = 300


class Waiting(Model):
    after: int | None = Field(None, ge=-1, description="Wait for a version above this one.")
    wait: float = Field(30, ge=0, description=f"Seconds to wait with `after`; cut to {_LONGEST_WAIT_S}.")
    dtype: FloatName | None = Field(None, description="The dtype of the reply's float tensors.")


class Setting(Model):
    """Fields of the body, for a file that is sent as it is."""

    add: bool | None = None
    base_version: Count | None = None


@route("POST", "/v1/sessions/{name}/step", {200: replies.Stepped}, body=VERBS["step"])
async def step(request: Request) -> Response:
    """Apply gradients

    Returns the tensors that were stepped, once the step is durable.
    """
    return await commands.run(request, "step")


@route("GET", "/v1/sessions/{name}/parameters", {200: replies.Parameters, 204: None}, query=Waiting)
async def get_parameters(request: Request) -> Response:
    """Read all parameters

    With `after`, waits for a later version, and answers 204 if none came.
    """
    query, reads, name = query_of(request, Waiting), fleet_of(request).reads, session_of(request)
    if query.after is None:
        reply = await reads.current(name, query.dtype)
    elif later := await reads.after(name, query.dtype, query.after, min(query.wait, _LONGEST_WAIT_S)):
        reply = later
    else:
        return Response(status_code=204)
    return await responses.render(reply, responses.wants_binary(request, False))


@route(
    "PUT",
    "/v1/sessions/{name}/parameters",
    {200: replies.Written},
    body=VERBS["set_parameters"],
    query=Setting,
)
async def set_parameters(request: Request) -> Response:
    """Set parameters

    The optimizer's state is kept. A model's own safetensors file can be sent as it is.
    """
    fields = query_of(request, Setting).model_dump(exclude_none=True)
    return await commands.run(request, "set_parameters", fields=fields)


@route("POST", "/v1/sessions/{name}/read", {200: replies.Parameters}, body=VERBS["read"])
async def read(request: Request) -> Response:
    """Read chosen tensors or rows"""
    return await commands.run(request, "read")
