"""Participant tokens. Each names its session, which holds only its digest."""

import base64
import hashlib
import secrets
import time
from dataclasses import dataclass, field
from typing import Any

import msgspec

from gradwire.errors import Invalid, NotFound, TooLarge, Unauthorized
from gradwire_workers.commands import verbs
from gradwire_workers.commands.messages import Command
from gradwire_workers.fleet import Fleet
from gradwire_workers.runtime import names
from gradwire_workers.runtime.schema import quoted
from gradwire_workers.store import tokens as store

PREFIX = "gwt_"
MOST = 100_000  # in a session


@dataclass(frozen=True, slots=True)
class Participant:
    session: str
    session_id: str
    client: str
    weight: float | None = field(default=None, compare=False)
    is_round_idle: bool = field(default=False, compare=False)


async def issue(
    fleet: Fleet, session: str, client: str, expires_in_s: float | None, weight: float | None, key: str
) -> dict[str, Any]:
    """A secret cannot be shown again, so a repeat under one `key` gets a second secret for the same token."""
    if weight is not None:
        await _require_weights(fleet, session)
    now = time.time()
    name = base64.urlsafe_b64encode(session.encode()).decode().rstrip("=")
    token = f"{PREFIX}{name}.{secrets.token_hex(24)}"
    request = repr((session, client, expires_in_s, weight, key))
    token_id = _digest(request)[:16] if key else secrets.token_hex(8)
    expires = None if expires_in_s is None else now + expires_in_s
    grant = store.Grant(token_id, client, now, expires, weight)
    outcome = await store.add(fleet.link, session, _digest(token), grant, MOST)
    if outcome == "full":
        await _live(fleet, session)  # This frees the places of the expired ones.
        outcome = await store.add(fleet.link, session, _digest(token), grant, MOST)
    if outcome == "missing":
        raise verbs.missing(session)
    if outcome == "full":
        raise TooLarge(f"a session has at most {MOST} tokens; revoke some")
    return {"token": token, **msgspec.structs.asdict(grant)}


async def _require_weights(fleet: Fleet, session: str) -> None:
    status = await fleet.submit(Command("status", session, fields={"until_version": 0}))
    federation = status.fields["settings"]["federation"] or {}
    if federation.get("privacy"):
        raise Invalid("a token cannot have a weight: under privacy all clients weigh alike")
    if federation.get("secure"):
        raise Invalid("a token cannot have a weight: under secure aggregation the server sees no weight")


async def verify(fleet: Fleet, token: str) -> Participant:
    try:
        encoded = token.removeprefix(PREFIX).partition(".")[0]
        session = names.check(base64.urlsafe_b64decode(encoded + "==").decode())
    except ValueError, Invalid:
        raise Unauthorized("the token is damaged; copy it whole") from None
    found = await store.find(fleet.link, session, _digest(token))
    if found is None:
        raise Unauthorized("the token is unknown: mistyped, expired, revoked, or its session was deleted")
    grant = found.grant
    if not grant.is_live(time.time()):
        raise Unauthorized("the token has expired; ask for a new one")
    return Participant(session, found.session_id, grant.client, grant.weight, found.is_round_idle)


async def describe(fleet: Fleet, session: str) -> list[dict[str, Any]]:
    """The live tokens, oldest first."""
    grants = sorted((await _live(fleet, session)).values(), key=lambda grant: grant.created)
    return list({grant.id: msgspec.structs.asdict(grant) for grant in grants}.values())


async def revoke(fleet: Fleet, session: str, client: str | None, token_id: str | None, key: str) -> None:
    """Matching nothing is an error, or a mistyped name would pass for a revocation."""
    grants = await _live(fleet, session)
    chosen = {
        digest: grant
        for digest, grant in grants.items()
        if client in (None, grant.client) and token_id in (None, grant.id)
    }
    receipt = key and _digest(repr((client, token_id, key)))
    if not await store.revoke(fleet.link, session, chosen, receipt or secrets.token_hex(16)):
        raise NotFound(f"session {quoted(session)} has no live token for {quoted(token_id or client)}")


async def _live(fleet: Fleet, session: str) -> dict[bytes, store.Grant]:
    """It also clears away the expired ones."""
    grants = await store.every(fleet.link, session)
    now = time.time()
    if grants is None:
        raise verbs.missing(session)
    await store.remove(fleet.link, session, [digest for digest, g in grants.items() if not g.is_live(now)])
    return {digest: grant for digest, grant in grants.items() if grant.is_live(now)}


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
