"""The ASGI application: FastAPI's routes behind one boundary for access, errors and metrics."""

import logging
import re
import time
from functools import cache

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gradwire.errors import Error, MethodNotAllowed, NoRoom, NotFound
from gradwire_service.api import OPERATIONS, metrics, openapi
from gradwire_service.http import access, responses
from gradwire_service.http.context import Context
from gradwire_service.http.routing import BareRoute
from gradwire_workers.runtime.schema import quoted

_log = logging.getLogger("gradwire.requests")
# FastAPI's own layers would be a good part of a small request, so these routes are reached around them.
_BUSIEST = re.compile("/v1/sessions/(?P<name>[^/]+)/(?:step|updates|parameters)")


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


class App:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._access = access.AccessCheck(context.config)
        self._api = api = FastAPI(title="gradwire", docs_url=None, redoc_url=None, redirect_slashes=False)
        api.openapi = cache(openapi.document)  # type: ignore[method-assign]
        for operation in OPERATIONS:
            api.router.add_api_route(
                operation.path, operation.endpoint, methods=[operation.method], route_class_override=BareRoute
            )
        self._busiest = {
            (method, route.path.rpartition("/")[2]): (route.endpoint, route.get_route_handler())
            for route in api.routes
            if isinstance(route, BareRoute) and _BUSIEST.fullmatch(route.path)
            for method in route.methods or ()
        }
        for kind in (Error, HTTPException, MemoryError, Exception):
            api.add_exception_handler(kind, _refuse)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()
        status = 0
        connection = scope["gradwire.connection"]

        async def noting(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)
            connection.moved_bytes += len(message.get("body", b""))

        path = scope["path"] = scope["raw_path"].decode("latin-1").rstrip("/") or "/"
        scope["gradwire.context"] = self._context
        scope["gradwire.headers"] = dict(scope["headers"])
        try:
            respond: ASGIApp = self._api
            try:
                if token := self._access.admit(path, scope["gradwire.headers"]):
                    await access.admit_participant(scope, token)
                found = _BUSIEST.fullmatch(path)
                if found and (direct := self._busiest.get((scope["method"], path.rpartition("/")[2]))):
                    (scope["endpoint"], handle) = direct
                    scope["path_params"] = found.groupdict()
                    respond = await handle(Request(scope, receive))
            except Exception as error:
                respond = await _refuse(Request(scope), error)
                if not isinstance(error, Error | MemoryError):
                    _log.exception("a request failed")
            await respond(scope, receive, noting)
        finally:
            if connection.hold:
                connection.hold.release()
            connection.hold.owner = None
            route = getattr(scope.get("endpoint"), "__name__", "none")
            seconds = time.perf_counter() - started
            metrics.observe(route, status, seconds)
            if _log.isEnabledFor(logging.DEBUG):
                session = scope.get("path_params", {}).get("name")
                _log.debug(
                    "request", extra={"route": route, "session": session, "status": status, "s": seconds}
                )


async def _refuse(request: Request, raised: Exception) -> Response:
    """Every failure leaves as a problem. The server logs an unforeseen one, whose text may not be shown."""
    path = request.scope["path"]
    if isinstance(raised, Error):
        return responses.problem(raised)
    if isinstance(raised, MemoryError):
        return responses.problem(NoRoom("the server has no memory for this request"))
    if not isinstance(raised, HTTPException):
        return responses.problem(Error("the server failed on this request; its log has the cause"))
    if raised.status_code != 405:
        hint = "; a slash in a session's name goes as %2F" if path.startswith("/v1/sessions/") else ""
        return responses.problem(NotFound(f"there is no route {quoted(path)}; see /docs{hint}"))
    routes = [
        route for route in request.app.routes if isinstance(route, BareRoute) and route.path_regex.match(path)
    ]
    allowed = ", ".join(sorted({method for route in routes for method in route.methods or ()})) or "GET"
    response = responses.problem(MethodNotAllowed(f"{quoted(path)} takes {allowed}, not {request.method}"))
    response.raw_headers.append((b"allow", allowed.encode()))
    return response
