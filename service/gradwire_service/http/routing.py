"""Declares routes. Each gets the bare request: FastAPI would read a whole body before checking anything."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from fastapi import Request, Response
from pydantic import BaseModel

from gradwire_service.http import access
from gradwire_service.http.request import HttpRequest
from gradwire_service.http.responses import BudgetedResponse, has_room
from gradwire_workers.contract import Verb
from gradwire_workers.runtime.schema import Model

Endpoint = Callable[[HttpRequest], Awaitable[Response]]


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

    async def from_fastapi(self, request: Request) -> Response:
        return await self.handle(HttpRequest.of(request.scope))

    async def handle(self, request: HttpRequest) -> Response:
        request.scope["endpoint"] = self.endpoint  # Its name labels the request's metrics.
        response = await self.endpoint(request)
        if self.method != "GET":
            return response
        if isinstance(response, BudgetedResponse) and not has_room(request, response):
            # Waiting with the reply in hand would take the very memory that is short, so it is made again.
            size = response.size
            del response
            await request.hold.take(size)
            response = await self.endpoint(request)
        await access.confirm(request)
        return response


OPERATIONS: list[Operation] = []


def route(
    method: str, path: str, replies: Mapping[int, Any], **details: Any
) -> Callable[[Endpoint], Endpoint]:
    """The endpoint's name is its operation id, and its docstring the description."""

    def register(endpoint: Endpoint) -> Endpoint:
        OPERATIONS.append(Operation(method, path, endpoint, replies, **details))
        return endpoint

    return register
