"""Kept versions: labels, the list of what is kept, and rewinding."""

from urllib.parse import unquote

from fastapi import Response

from gradwire_service.api import schemas, submit
from gradwire_service.http import responses
from gradwire_service.http.request import HttpRequest
from gradwire_service.http.routing import NoQuery, route
from gradwire_workers.contract import VERBS, LabelName
from gradwire_workers.runtime.schema import Model

_VERSIONS = "/v1/sessions/{name}/versions"


class _Path(Model):
    label: LabelName


def _label(request: HttpRequest) -> str:
    request.query(NoQuery)
    return _Path.parse({"label": unquote(request.path_params["label"].encode("latin-1"))}).label


@route("GET", _VERSIONS, {200: schemas.Versions})
async def list_versions(request: HttpRequest) -> Response:
    """List the kept versions and the labels"""
    return await submit.ask(request, "versions")


@route("PUT", _VERSIONS + "/{label}", {200: schemas.Label}, body=VERBS["keep"])
async def keep_version(request: HttpRequest) -> Response:
    """Keep a version under a label

    Nothing is copied. A label that is in use moves.
    """
    return await submit.run(request, "keep", label=_label(request))


@route("GET", _VERSIONS + "/{label}", {200: schemas.LabelWithExtra})
async def get_label(request: HttpRequest) -> Response:
    """Read a label, with its `extra` and `tensors`"""
    reply = await request.fleet.submit(submit.command_of(request, "label", label=_label(request)))
    return responses.render(reply, responses.wants_binary(request, False))


@route("DELETE", _VERSIONS + "/{label}", {204: None})
async def delete_label(request: HttpRequest) -> Response:
    """Delete a label. Its version goes too, unless something else keeps it"""
    return await submit.ask(request, "let_go", label=_label(request))


@route("POST", "/v1/sessions/{name}/rewind", {200: schemas.Rewound}, body=VERBS["rewind"])
async def rewind(request: HttpRequest) -> Response:
    """Make a kept version the present

    Its tensors, optimizer state and step count become a new version. Settings and history stay.
    """
    return await submit.run(request, "rewind")
