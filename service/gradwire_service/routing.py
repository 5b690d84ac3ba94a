"""Declares routes. Each gets the bare request: FastAPI would read a whole body before checking anything."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar
from urllib.parse import unquote

from fastapi import Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel

from gradwire.errors import Invalid
from gradwire_service.config import Config
from gradwire_workers import names
from gradwire_workers.contract import Verb
from gradwire_workers.fleet import Fleet
from gradwire_workers.schema import Model, quoted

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


class BareRoute(APIRoute):
    def get_route_handler(self) -> Any:
        return self.endpoint


def fleet_of(request: Request) -> Fleet:
    fleet: Fleet = request.scope["gradwire.fleet"]
    return fleet


def config_of(request: Request) -> Config:
    config: Config = request.scope["gradwire.config"]
    return config


def session_of(request: Request) -> str:
    """Routes match the path as it was sent, so that a name may hold an escaped slash."""
    name: str = request.scope["path_params"]["name"]
    try:
        return names.check(unquote(name.encode("latin-1").decode(), errors="strict"))
    except UnicodeDecodeError:
        raise Invalid(f"the session's name {quoted(name)} is not percent-encoded UTF-8") from None


def query_of(request: Request, model: type[Q]) -> Q:
    given = request.query_params
    if twice := [name for name in given if len(given.getlist(name)) > 1]:
        raise Invalid(f"the query gives {quoted(twice[0])} twice")
    return model.parse(dict(given), "query")
