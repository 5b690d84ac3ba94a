"""Participant tokens: issuing, listing and revoking them."""

from fastapi import Request, Response
from pydantic import Field

from gradwire.errors import Invalid
from gradwire_service.api import schemas, submit
from gradwire_service.http import bodies, responses
from gradwire_service.http.routing import NoQuery, fleet_of, query_of, route, session_of
from gradwire_workers import tokens
from gradwire_workers.contract import ClientName, Verb
from gradwire_workers.runtime.schema import Model

_TOKENS = "/v1/sessions/{name}/tokens"


class TokenRequest(Model):
    client: ClientName = Field(description="The name that it contributes under.")
    expires_in_s: float | None = Field(None, gt=0, le=1e10, description="By default it does not expire.")


class Revoking(Model):
    client: str | None = Field(None, max_length=200, description="Revoke all tokens of this client.")
    id: str | None = Field(None, max_length=64, description="Revoke the token with this id.")


def _key(request: Request) -> str:
    key, sequence = submit.idempotency_of(request)
    return key and f"{key}:{sequence}"


@route("POST", _TOKENS, {201: schemas.IssuedToken}, body=Verb(TokenRequest))
async def create_token(request: Request) -> Response:
    """Issue a participant token

    It reads this session's status and parameters, and contributes as `client`. It is shown only once.
    """
    query_of(request, NoQuery)
    session = session_of(request)
    key = _key(request)
    asked = TokenRequest.parse(await bodies.fields(request))
    issued = await tokens.issue(fleet_of(request), session, asked.client, asked.expires_in_s, key)
    response = responses.json(issued, 201)
    response.raw_headers.append((b"cache-control", b"no-store"))
    return response


@route("GET", _TOKENS, {200: schemas.Tokens})
async def list_tokens(request: Request) -> Response:
    """List the live tokens, without their secrets"""
    query_of(request, NoQuery)
    return responses.json({"tokens": await tokens.describe(fleet_of(request), session_of(request))})


@route("DELETE", _TOKENS, {204: None}, query=Revoking)
async def revoke_tokens(request: Request) -> Response:
    """Revoke a client's tokens, or one token"""
    query = query_of(request, Revoking)
    if query.client is None and query.id is None:
        raise Invalid("say which tokens to revoke, with ?client=NAME or ?id=ID")
    await tokens.revoke(fleet_of(request), session_of(request), query.client, query.id, _key(request))
    return Response(status_code=204)
