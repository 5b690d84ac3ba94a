"""Participant tokens: issuing, listing and revoking them."""

from fastapi import Response
from pydantic import Field

from gradwire.errors import Invalid
from gradwire_service.api import schemas, submit
from gradwire_service.http import bodies, responses
from gradwire_service.http.request import HttpRequest
from gradwire_service.http.routing import NoQuery, route
from gradwire_workers import tokens
from gradwire_workers.contract import ClientName, Verb
from gradwire_workers.runtime.schema import Model

_TOKENS = "/v1/sessions/{name}/tokens"


class TokenRequest(Model):
    client: ClientName = Field(description="The name that it contributes under.")
    expires_in_s: float | None = Field(None, gt=0, le=1e10, description="By default it does not expire.")
    weight: float | None = Field(None, gt=0, description="Replaces whatever weight that client sends.")


class Revoking(Model):
    client: str | None = Field(None, max_length=200, description="Revoke all tokens of this client.")
    id: str | None = Field(None, max_length=64, description="Revoke the token with this id.")


def _key(request: HttpRequest) -> str:
    key, sequence = submit.idempotency_of(request)
    return key and f"{key}:{sequence}"


@route("POST", _TOKENS, {201: schemas.IssuedToken}, body=Verb(TokenRequest))
async def create_token(request: HttpRequest) -> Response:
    """Issue a participant token

    It reads this session's status and parameters, and contributes and evaluates as `client`. It is shown
    only once.
    """
    request.query(NoQuery)
    session = request.session_name
    key = _key(request)
    asked = TokenRequest.parse(await bodies.fields(request))
    issued = await tokens.issue(request.fleet, session, asked.client, asked.expires_in_s, asked.weight, key)
    response = responses.json(issued, 201)
    response.raw_headers.append((b"cache-control", b"no-store"))
    return response


@route("GET", _TOKENS, {200: schemas.Tokens})
async def list_tokens(request: HttpRequest) -> Response:
    """List the live tokens, without their secrets"""
    request.query(NoQuery)
    return responses.json({"tokens": await tokens.describe(request.fleet, request.session_name)})


@route("DELETE", _TOKENS, {204: None}, query=Revoking)
async def revoke_tokens(request: HttpRequest) -> Response:
    """Revoke a client's tokens, or one token"""
    query = request.query(Revoking)
    if query.client is None and query.id is None:
        raise Invalid("say which tokens to revoke, with ?client=NAME or ?id=ID")
    await tokens.revoke(request.fleet, request.session_name, query.client, query.id, _key(request))
    return Response(status_code=204)
