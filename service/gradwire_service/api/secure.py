"""A site's messages in a secure round. The manual's page on secure aggregation defines their bytes."""

from fastapi import Response
from pydantic import BaseModel, Field

from gradwire_service.api import schemas, submit, waiting
from gradwire_service.http.request import HttpRequest
from gradwire_service.http.routing import route
from gradwire_workers.contract import VERBS, ClientName

_SECURE = "/v1/sessions/{name}/secure"


class Viewing(waiting.ForTurn):
    client: ClientName | None = Field(None, description="Required, unless a participant's token names it.")


class MemberKeys(BaseModel):
    cipher_key: str
    mask_key: str
    seed_digest: str


class ReceivedShares(BaseModel):
    ciphertext: str
    seed_share_digest: str
    key_share_digest: str


class SecureView(schemas.Counters):
    session_id: str
    round: int
    turn: str
    phase: schemas.SecurePhase
    is_member: bool = Field(description="If not, the site waits for the next round.")
    threshold: int | None = Field(None, description="In the shares phase.")
    members: dict[str, MemberKeys] | None = Field(None, description="In the shares phase.")
    shares: dict[str, ReceivedShares] | None = Field(None, description="In the update phase: by dealer.")
    survivors: list[str] | None = Field(
        None, description="In the unmask phase: whose updates are in the sum."
    )
    dropped: list[str] | None = Field(None, description="In the unmask phase: the other dealers.")


class Taken(schemas.Written):
    received: int = Field(description="The messages of this phase, this one included.")
    turn: str = Field(description="Wait for it to pass, with `GET secure?turn=`.")


@route("GET", _SECURE, {200: SecureView}, query=Viewing)
async def get_secure_round(request: HttpRequest) -> Response:
    """Read what a site needs for the secure round's present phase

    With `turn`, it first waits until the phase or the round has changed, or the time is up.
    """
    query = request.query(Viewing)
    await waiting.past_turn(request, query)
    return await submit.ask(request, "secure_view", fields={"client": query.client})


@route("POST", f"{_SECURE}/keys", {200: Taken}, body=VERBS["secure_keys"])
async def send_keys(request: HttpRequest) -> Response:
    """Join a secure round

    With two fresh public keys, and a digest of the seed of the site's own mask.
    """
    return await submit.run(request, "secure_keys")


@route("POST", f"{_SECURE}/shares", {200: Taken}, body=VERBS["secure_shares"])
async def send_shares(request: HttpRequest) -> Response:
    """Deal shares of the site's seed and mask key, encrypted to each member"""
    return await submit.run(request, "secure_shares")


@route("POST", f"{_SECURE}/update", {200: Taken}, body=VERBS["secure_update"])
async def send_masked_update(request: HttpRequest) -> Response:
    """Send the masked update

    The body is safetensors, with one U64 tensor named `@masked/vector`. Its other fields are those of the
    schema `SecureUpdate`.
    """
    return await submit.upload(request, "secure_update")


@route("POST", f"{_SECURE}/unmask", {200: Taken}, body=VERBS["secure_unmask"])
async def send_unmasking_shares(request: HttpRequest) -> Response:
    """Reveal shares of the survivors' seeds, and of the other dealers' mask keys

    A site must never reveal both for one dealer.
    """
    return await submit.run(request, "secure_unmask")


@route("POST", f"{_SECURE}/leave", {200: Taken}, body=VERBS["secure_leave"])
async def leave_secure_round(request: HttpRequest) -> Response:
    """Drop out of a secure round, so that nobody waits for this site"""
    return await submit.run(request, "secure_leave")
