"""Declares routes. Each gets the bare request: FastAPI would read a whole body before checking anything."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, TypeVar
from urllib.parse import unquote

from fastapi import Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel
from starlette.types import Scope, Send

from gradwire.errors import Invalid
from gradwire_service.http import access
from gradwire_service.http.context import Context
from gradwire_service.http.uvicorn_peer import Connection
from gradwire_service.limits import SMALL_BYTES
from gradwire_workers.contract import Verb
from gradwire_workers.fleet import Fleet
from gradwire_workers.runtime import names
from gradwire_workers.runtime.schema import Model, quoted

Endpoint = Callable[[Request], Awaitable[Response]]
Q = TypeVar("Q", bound=Model)


class NoQuery(Model):
    pass


@dataclass(frozen=True)
class Operation:
    """A route and its documentation. `replies` maps a status to its schema, or to None for no body."""

    method: str
    path: str
    endpoint: Endpoint
    replies: Mapping[int, type[BaseModel] | str | None] = field(default_factory=dict)
    body: Verb | None = None
    query: type[Model] = NoQuery
    documented: bool = True


OPERATIONS: list[Operation] = []


def route(
    method: str, path: str, replies: Mapping[int, Any], **details: Any
) -> Callable[[Endpoint], Endpoint]:
    """The endpoint's name is its operation id, and its docstring the description."""

    def register(endpoint: Endpoint) -> Endpoint:
        OPERATIONS.append(Operation(method, path, endpoint, replies, **details))
        return endpoint

    return register


class BudgetedResponse(Response):
    """A response that keeps `size` bytes of `source` in memory until it is sent. Others may share them."""

    size: int
    source: object

    async def start(self, scope: Scope, send: Send) -> None:
        hold = scope["gradwire.connection"].hold
        if self.size > SMALL_BYTES and not hold.is_sharing:
            hold.share(self.source, self.size, forced=True)  # a write cannot be refused once it is made
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})


def has_room(request: Request, response: Response) -> bool:
    """Whether the reply to a read fits the byte budget, in which it then counts."""
    if not isinstance(response, BudgetedResponse) or response.size <= SMALL_BYTES:
        return True
    return connection_of(request).hold.share(response.source, response.size, forced=False)


class BareRoute(APIRoute):
    def get_route_handler(self) -> Any:
        return self._read if self.methods == {"GET"} else self.endpoint

    async def _read(self, request: Request) -> Response:
        response: Response = await self.endpoint(request)
        if isinstance(response, BudgetedResponse) and not has_room(request, response):
            # Waiting with the reply in hand would take the very memory that is short.
            size = response.size
            del response
            await connection_of(request).hold.take(size)
            response = await self.endpoint(request)
        await access.confirm(request.scope)
        return response


def context_of(request: Request) -> Context:
    context: Context = request.scope["gradwire.context"]
    return context


def fleet_of(request: Request) -> Fleet:
    return context_of(request).fleet


def connection_of(request: Request) -> Connection:
    connection: Connection = request.scope["gradwire.connection"]
    return connection


def header_of(request: Request, name: bytes) -> str:
    """The header with this lower-case name, or "". Starlette's own lookup is several times slower."""
    value: bytes = request.scope["gradwire.headers"].get(name, b"")
    return value.decode("latin-1")


def session_of(request: Request) -> str:
    """Routes match the path as it was sent, so that a name may hold an escaped slash."""
    return _session(request.scope["path_params"]["name"])


@lru_cache(4096)
def _session(name: str) -> str:
    try:
        return names.check(unquote(name.encode("latin-1").decode(), errors="strict"))
    except UnicodeDecodeError:
        raise Invalid(f"the session's name {quoted(name)} is not percent-encoded UTF-8") from None


def query_of(request: Request, model: type[Q]) -> Q:
    given = request.query_params
    if twice := [name for name in given if len(given.getlist(name)) > 1]:
        raise Invalid(f"the query gives {quoted(twice[0])} twice")
    return model.parse(dict(given), "query")
