"""The ASGI application: FastAPI's routes behind one boundary for access, errors and metrics."""

import logging
import re
import time
from functools import cache
from typing import Any
from urllib.parse import quote, unquote_to_bytes

from fastapi import FastAPI, Request, Response
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gradwire.errors import Error, MethodNotAllowed, NoRoom, NotFound
from gradwire_service.api import OPERATIONS, metrics, openapi
from gradwire_service.http import access, responses
from gradwire_service.http.budget import Hold
from gradwire_service.http.context import Context
from gradwire_service.http.peer import PEER_KEY, AsgiPeer
from gradwire_service.http.request import REQUEST_KEY, HttpRequest
from gradwire_workers.runtime.schema import quoted

_log = logging.getLogger("gradwire.requests")

# FastAPI's own layers add an eighth to a small step, so these routes are reached around them.
_BUSIEST = re.compile("/v1/sessions/(?P<name>[^/]+)/(?P<last>step|updates|parameters|secure(/[a-z]+)?)")
_NAMELESS = re.compile("/v1/sessions/-(?=/|$)")


def build(context: Context) -> ASGIApp:
    if not context.config.cors_origins:
        return App(context)
    return CORSMiddleware(
        App(context),
        allow_origins=context.config.cors_origins,
        allow_methods=["*"],
        allow_headers=["*"],
        expose_headers=["Retry-After", "Preference-Applied"],
    )


class _BareRoute(APIRoute):
    """A route whose endpoint gets the request as it is, with none of FastAPI's parsing."""

    def get_route_handler(self) -> Any:
        return self.endpoint


def _fastapi() -> FastAPI:
    api = FastAPI(title="gradwire", docs_url=None, redoc_url=None, redirect_slashes=False)
    api.openapi = cache(openapi.document)  # type: ignore[method-assign]
    for operation in OPERATIONS:
        api.router.add_api_route(
            operation.path,
            operation.from_fastapi,
            methods=[operation.method],
            route_class_override=_BareRoute,
        )
    for kind in (Error, HTTPException, MemoryError, Exception):
        api.add_exception_handler(kind, _refuse)
    return api


class App:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._access = access.AccessCheck(context.config)
        self._api = _fastapi()
        self._busiest = {}
        for operation in OPERATIONS:
            if found := _BUSIEST.fullmatch(operation.path):
                self._busiest[operation.method, found["last"]] = operation

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()
        status = 0

        async def noting_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        scope["path"] = _path_as_sent(scope)
        if scope["query_string"]:
            _take_name_from_query(scope)
        peer = scope.get(PEER_KEY) or AsgiPeer(Hold(self._context.memory))
        request = HttpRequest(scope, receive, self._context, peer)
        scope[REQUEST_KEY] = request
        try:
            respond = await self._responder(request)
            await respond(scope, receive, noting_status)
        finally:
            del scope[REQUEST_KEY]  # The cycle would keep the request's body until the next collection.
            if peer.hold:
                peer.hold.release()
            peer.hold.owner = None
            _record(scope, status, time.perf_counter() - started)

    async def _responder(self, request: HttpRequest) -> ASGIApp:
        """The response, or else FastAPI, which will find the route."""
        path = request.scope["path"]
        try:
            if token := self._access.admit(path, request.raw_headers):
                await access.admit_participant(request, token)
            found = _BUSIEST.fullmatch(path)
            operation = self._busiest.get((request.method, found["last"])) if found else None
            if found is None or operation is None:
                return self._api
            request.scope["path_params"] = {"name": found["name"]}
            return await operation.handle(request)
        except Exception as error:
            if not isinstance(error, Error | MemoryError):
                _log.exception("a request failed")
            return await _refuse(request, error)


def _path_as_sent(scope: Scope) -> str:
    """With its escapes, so that a slash in a session's name is not taken for the end of the name."""
    raw: bytes | None = scope.get("raw_path")
    path = raw.decode("latin-1") if raw else quote(scope["path"])
    return path.removeprefix(scope.pop("root_path", "")).rstrip("/") or "/"


def _take_name_from_query(scope: Scope) -> None:
    """`/v1/sessions/-/step?name=a%2Fb` is `/v1/sessions/a%2Fb/step`, in a form that no proxy alters."""
    found = _NAMELESS.match(scope["path"])
    items = scope["query_string"].split(b"&")
    names = [item for item in items if item.startswith(b"name=")]
    if found and len(names) == 1 and names != [b"name="]:
        name = quote(unquote_to_bytes(names[0].removeprefix(b"name=").replace(b"+", b" ")), safe="")
        scope["path"] = f"/v1/sessions/{name}{scope['path'][found.end() :]}"
        scope["query_string"] = b"&".join(item for item in items if item not in names)


def _record(scope: Scope, status: int, seconds: float) -> None:
    route = getattr(scope.get("endpoint"), "__name__", "none")
    metrics.observe(route, status, seconds)
    if _log.isEnabledFor(logging.DEBUG):
        session = scope.get("path_params", {}).get("name")
        _log.debug("request", extra={"route": route, "session": session, "status": status, "s": seconds})


async def _refuse(request: Request, raised: Exception) -> Response:
    """Every failure leaves as a problem. The server logs an unforeseen one, whose text may not be shown."""
    if isinstance(raised, Error):
        return responses.problem(raised)
    if isinstance(raised, MemoryError):
        return responses.problem(NoRoom("the server has no memory for this request"))
    if isinstance(raised, HTTPException):
        return _wrong_method(request) if raised.status_code == 405 else _no_route(request.scope["path"])
    return responses.problem(Error("the server failed on this request; its log has the cause"))


def _no_route(path: str) -> Response:
    detail = f"there is no route {quoted(path)}; see /docs"
    if path.startswith("/v1/sessions/"):
        detail += "; a slash in a session's name goes as %2F, or as in /v1/sessions/-?name=a%2Fb"
    return responses.problem(NotFound(detail))


def _wrong_method(request: Request) -> Response:
    path = request.scope["path"]
    methods: set[str] = set()
    for route in request.app.routes:
        if isinstance(route, _BareRoute) and route.path_regex.match(path):
            methods |= route.methods or set()
    allowed = ", ".join(sorted(methods)) or "GET"
    response = responses.problem(MethodNotAllowed(f"{quoted(path)} takes {allowed}, not {request.method}"))
    response.raw_headers.append((b"allow", allowed.encode()))
    return response
