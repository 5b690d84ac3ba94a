"""The records of a federated study: sites' evaluations, and the audit trail."""

from typing import Literal

from fastapi import Response
from pydantic import BaseModel, ConfigDict, Field

from gradwire_service.api import schemas, submit
from gradwire_service.http import responses
from gradwire_service.http.request import HttpRequest
from gradwire_service.http.routing import route
from gradwire_workers.contract import VERBS, Count
from gradwire_workers.runtime.schema import Model

_SESSION = "/v1/sessions/{name}"
_LONGEST_PAGE = 1000


class Evaluated(schemas.Written):
    ignored: list[str] = Field([], description="`metrics`, under privacy or secure aggregation.")


class SiteRecord(BaseModel):
    version: int
    kind: Literal["evaluation", "training"] = Field(
        description="The site's scores for this version, or the metrics of its contribution to it."
    )
    time: float
    client: str
    weight: float | None
    metrics: dict[str, float | None]
    staleness: int | None


class Evaluations(BaseModel):
    evaluations: list[SiteRecord]


class Event(BaseModel):
    """Each type has further fields of its own."""

    model_config = ConfigDict(extra="allow")

    id: int
    time: float
    type: str
    by: Literal["owner", "site", "server"]


class Events(BaseModel):
    events: list[Event]
    next: int | None = Field(description="Pass it as `after` for the next page.")


class OfVersions(Model):
    after: int = Field(-1, ge=-1, lt=2**53, description="Only versions above this one.")


class OfEvents(Model):
    after: Count = Field(0, description="Only events whose `id` is above this one.")
    limit: int = Field(_LONGEST_PAGE, ge=1, description=f"Cut to {_LONGEST_PAGE}.")


@route("POST", f"{_SESSION}/evaluations", {200: Evaluated}, body=VERBS["evaluate"])
async def report_evaluation(request: HttpRequest) -> Response:
    """Report a site's scores for a version

    That version's history gains `evaluation`, the sites' weighted mean. A site's later report replaces its
    earlier one.
    """
    return await submit.run(request, "evaluate")


@route("GET", f"{_SESSION}/evaluations", {200: Evaluations}, query=OfVersions)
async def get_evaluations(request: HttpRequest) -> Response:
    """Read each site's evaluations and training metrics, by version"""
    query = request.query(OfVersions)
    return responses.json(await request.fleet.evaluations(request.session_name, query.after))


@route("GET", f"{_SESSION}/events", {200: Events}, query=OfEvents)
async def get_events(request: HttpRequest) -> Response:
    """Read who did what and when, oldest first"""
    query = request.query(OfEvents)
    limit = min(query.limit, _LONGEST_PAGE)
    return responses.json(await request.fleet.events(request.session_name, query.after, limit))
