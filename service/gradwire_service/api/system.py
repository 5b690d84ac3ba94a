"""What the service offers and how it is doing."""

import asyncio
from contextlib import suppress
from functools import cache
from typing import Any

from fastapi import Response

from gradwire.errors import Error, Unavailable
from gradwire_service.api import metrics, schemas
from gradwire_service.http import responses
from gradwire_service.http.request import HttpRequest
from gradwire_service.http.routing import route
from gradwire_workers.contract import catalog, schedule_catalog


@cache
def _catalog() -> dict[str, Any]:
    return {"optimizers": catalog(), "schedules": schedule_catalog()}


@route("GET", "/v1/optimizers", {200: schemas.Catalog})
async def list_optimizers(request: HttpRequest) -> Response:
    """List every rule and schedule, with the schema of its settings"""
    rules = {entry["name"]: entry for entry in (*_catalog()["optimizers"], *request.fleet.plugin_rules())}
    return responses.json(_catalog() | {"optimizers": [rules[name] for name in sorted(rules)]})


@route("GET", "/v1/workers", {200: schemas.Workers})
async def list_workers(request: HttpRequest) -> Response:
    """List the live workers"""
    return responses.json({"workers": await request.fleet.workers()})


@route("GET", "/v1/storage", {200: schemas.Storage})
async def get_storage(request: HttpRequest) -> Response:
    """Show the room that is left, in Redis and on disk"""
    return responses.json(await request.fleet.blobs.describe())


@route("GET", "/healthz", {200: schemas.Health})
async def health(request: HttpRequest) -> Response:
    """Whether this process answers"""
    return responses.json({"status": "ok"})


@route("GET", "/readyz", {200: schemas.Health})
async def readiness(request: HttpRequest) -> Response:
    """Whether Redis answers, a worker is alive and the background jobs run"""
    try:
        workers = await request.fleet.workers()
    except Error:
        # This route needs no key, so it names no address.
        raise Unavailable("Redis does not answer, or refuses this server") from None
    if failing := request.fleet.failing_jobs():
        raise Unavailable(f"the {failing[0]} job is failing; the server's log has the cause")
    if not workers:
        raise Unavailable("no worker is alive; start one with `gradwire worker`")
    return responses.json({"status": "ready"})


@route("GET", "/metrics", {200: "text/plain"})
async def get_metrics(request: HttpRequest) -> Response:
    """Metrics for Prometheus"""
    storage = {}
    with suppress(Error, TimeoutError):  # The other metrics matter most while Redis is away.
        async with asyncio.timeout(1):
            storage = await request.fleet.blobs.describe()
    return metrics.exposition(request.fleet.last_known_workers(), storage)
