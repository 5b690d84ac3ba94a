"""A session's life: creation, status, settings, history, checkpoints, forks and deletion."""

from fastapi import Response
from pydantic import Field

from gradwire import codec
from gradwire_service.api import schemas, submit, waiting
from gradwire_service.http import bodies, responses
from gradwire_service.http.request import HttpRequest
from gradwire_service.http.routing import route
from gradwire_workers.contract import VERBS, ClientName, Count, Fork, IfExists, Verb, Version
from gradwire_workers.runtime.schema import Model

_SESSION = "/v1/sessions/{name}"
_CREATED = {201: schemas.Status, 200: schemas.Status}
_LONGEST_PAGE = 1000
_LONGEST_HISTORY_PAGE = 10_000


class Describing(waiting.ForTurn):
    client: ClientName | None = Field(None, description="Give this site's view, as its token would get it.")
    until_version: Count | None = Field(
        None, description="From this version on the site wants no round, so this request starts none."
    )


class OfSession(Model):
    session_id: str | None = Field(None, max_length=64, description="Act only if the session has this id.")


class Creating(Model):
    if_exists: IfExists = Field(
        "error", description="When the name is taken: 409, keep that session, or replace it."
    )


class Forking(Creating, OfSession):
    pass


class Loading(OfSession):
    base_version: Count | None = Field(None, description="Load only if the session is at this version.")


class Exporting(OfSession):
    version: Version | None = Field(None, description="Export this kept version, or the one with this label.")


class BackingUp(Model):
    labelled_only: bool = Field(False, description="Leave out the versions that only `keep` keeps.")


class Deleting(Model):
    id: str | None = Field(None, max_length=64, description="Delete only the session with this id.")


class Listing(Model):
    after: str = Field("", max_length=200, description="The `next` of the page before.")
    search: str = Field("", max_length=200, description="Only names that hold this, in any letter case.")
    limit: int = Field(100, ge=1, description=f"Cut to {_LONGEST_PAGE}.")


class Paging(Model):
    after: int = Field(-1, ge=-1, lt=2**53, description="Only versions above this one.")
    limit: int = Field(_LONGEST_HISTORY_PAGE, ge=1, description=f"Cut to {_LONGEST_HISTORY_PAGE}.")


@route("GET", "/v1/sessions", {200: schemas.SessionList}, query=Listing)
async def list_sessions(request: HttpRequest) -> Response:
    """List sessions, in order of name"""
    query = request.query(Listing)
    page = await request.fleet.sessions(query.after, query.search, min(query.limit, _LONGEST_PAGE))
    return responses.json(page)


@route("PUT", _SESSION, _CREATED, body=VERBS["create"], query=Creating)
async def create_session(request: HttpRequest) -> Response:
    """Create a session

    A name in use gets 409, so that a script run twice never trains on from old state unawares.
    """
    return await submit.run(request, "create", if_exists=request.query(Creating).if_exists)


@route("GET", _SESSION, {200: schemas.Status}, query=Describing)
async def get_session(request: HttpRequest) -> Response:
    """Describe a session

    With `turn`, it first waits until a site may have something new to do, or the time is up.
    """
    query = request.query(Describing)
    await waiting.past_turn(request, query)
    fields = query.model_dump(include={"client", "until_version"}, exclude_none=True)
    return await submit.ask(request, "status", fields=fields)


@route("PATCH", _SESSION, {200: schemas.Status}, body=VERBS["configure"], query=OfSession)
async def configure_session(request: HttpRequest) -> Response:
    """Change settings

    `optimizer` and `federation` are merged into the present ones; any other setting is replaced.
    """
    return await submit.run(request, "configure", session_id=request.query(OfSession).session_id)


@route("DELETE", _SESSION, {204: None}, query=Deleting)
async def delete_session(request: HttpRequest) -> Response:
    """Delete a session, ending its waits and tokens"""
    return await submit.ask(request, "delete", session_id=request.query(Deleting).id)


@route("GET", f"{_SESSION}/history", {200: schemas.History}, query=Paging)
async def get_history(request: HttpRequest) -> Response:
    """Read the record of each version, oldest first"""
    query = request.query(Paging)
    limit = min(query.limit, _LONGEST_HISTORY_PAGE)
    return responses.json(await request.fleet.history(request.session_name, query.after, limit))


@route("POST", f"{_SESSION}/history", {200: schemas.Written}, body=VERBS["report"])
async def report_metrics(request: HttpRequest) -> Response:
    """Add evaluation metrics to a version"""
    return await submit.run(request, "report")


@route("GET", f"{_SESSION}/checkpoint", {200: codec.MEDIA_TYPE}, query=Exporting)
async def get_checkpoint(request: HttpRequest) -> Response:
    """Export the session as one safetensors file"""
    return await submit.export(request, "checkpoint", **dict(request.query(Exporting)))


@route("PUT", f"{_SESSION}/checkpoint", _CREATED, body=VERBS["restore"], query=Creating)
async def restore_checkpoint(request: HttpRequest) -> Response:
    """Create a session from a checkpoint"""
    return await submit.run(request, "restore", if_exists=request.query(Creating).if_exists)


@route("GET", f"{_SESSION}/backup", {200: codec.MEDIA_TYPE}, query=BackingUp)
async def get_backup(request: HttpRequest) -> Response:
    """Back up one moment of the session

    With its history, evaluations, events, tokens, idempotency keys, kept versions and open round.
    """
    fields = {**request.query(BackingUp).model_dump(), "most_bytes": request.context.config.body_bytes}
    return await submit.export(request, "backup", fields=fields)


@route("PUT", f"{_SESSION}/backup", _CREATED, body=VERBS["restore_backup"], query=Creating)
async def restore_backup(request: HttpRequest) -> Response:
    """Create a session from a backup

    It gets a new id. Over an existing session, that one's revocations, events and privacy spent stay.
    """
    return await submit.run(request, "restore_backup", if_exists=request.query(Creating).if_exists)


@route("POST", f"{_SESSION}/load", {200: schemas.Status}, body=VERBS["load"], query=Loading)
async def load_checkpoint(request: HttpRequest) -> Response:
    """Load a checkpoint into a session

    Its tensors, state, `optimizer` and `groups` become the next version. The session keeps its id, history,
    tokens and other settings.
    """
    return await submit.run(request, "load", fields=request.query(Loading).model_dump(exclude_none=True))


@route("POST", f"{_SESSION}/fork", _CREATED, body=Verb(Fork), query=Forking)
async def fork_session(request: HttpRequest) -> Response:
    """Create a session from this one

    Any settings given are changed in the new one. A tensor whose rule changes starts with fresh state.
    """
    command = submit.command_of(request, "restore", **dict(request.query(Forking)))
    body = await bodies.receive(request, ())
    async with request.context.exports:
        return responses.render(await request.fleet.fork(command, body.data))
