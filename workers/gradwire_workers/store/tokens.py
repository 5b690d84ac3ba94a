"""Participants' grants, each under the digest of its token. They are dropped with their session."""

from typing import NamedTuple

import msgspec

from gradwire_workers.redis import keys
from gradwire_workers.redis.link import Link
from gradwire_workers.redis.replies import pairs
from gradwire_workers.redis.script import Script
from gradwire_workers.store import events
from gradwire_workers.store.journal import RECEIPT_S

# ARGV: digest, grant, the most grants that a session may hold, and the event's trail and text.
_ADD = Script(
    events.LUA
    + """
    if redis.call('EXISTS', HEAD) == 0 then return 'missing' end
    if redis.call('HEXISTS', TOKENS, ARGV[1]) == 1 then return 'ok' end
    if redis.call('HLEN', TOKENS) >= tonumber(ARGV[3]) then return 'full' end
    redis.call('HSET', TOKENS, ARGV[1], ARGV[2])
    add_event(ARGV[4], ARGV[5])
    return 'ok'"""
)
_REVOCATIONS_KEPT = 100_000
# ARGV: a receipt, then each digest with its event's trail and text.
# A repeat succeeds, and spares the tokens that were made since.
_REVOKE = Script(
    events.LUA
    + f"""
    if redis.call('EXISTS', DELETED .. ARGV[1]) == 1 then return 1 end
    if #ARGV == 1 then return 0 end
    for i = 2, #ARGV, 3 do
      if redis.call('HDEL', TOKENS, ARGV[i]) == 1 then
        redis.call('ZADD', REVOKED, redis.call('TIME')[1], ARGV[i])
        add_event(ARGV[i + 1], ARGV[i + 2])
      end
    end
    redis.call('ZREMRANGEBYRANK', REVOKED, 0, -{_REVOCATIONS_KEPT + 1})
    redis.call('SET', DELETED .. ARGV[1], 1, 'EX', {RECEIPT_S})
    return 1""",
    when_full=True,
)
_FIND = Script(
    "return {redis.call('HGET', TOKENS, ARGV[1]), unpack(redis.call('HMGET', HEAD, 'id', 'idle'))}",
    when_full=True,
)


class Grant(msgspec.Struct, frozen=True):
    id: str
    client: str
    created: float
    expires: float | None
    weight: float | None = None

    def is_live(self, now: float) -> bool:
        return self.expires is None or now < self.expires


class Found(NamedTuple):
    grant: Grant
    session_id: str
    is_round_idle: bool  # A round that was drawn in secret awaits the request that starts its clock.


_read = msgspec.json.Decoder(Grant).decode


async def add(link: Link, session: str, digest: str, grant: Grant, most: int) -> str:
    """Returns "ok", "missing" if there is no such session, or "full"."""
    prefix = keys.session(session)
    event = {"type": "token_created", "by": "owner", "client": grant.client, "token_id": grant.id}
    # The expiry is left out, since it differs between a request and its retry.
    told = events.stored(event | {"weight": grant.weight}, grant.id)
    (outcome,) = await link.send_durably(
        prefix, _ADD(prefix, digest, msgspec.json.encode(grant), most, *told)
    )
    return str(outcome.decode())


async def find(link: Link, session: str, digest: str) -> Found | None:
    prefix = keys.session(session)
    ((grant, session_id, idle),) = await link.send(prefix, _FIND(prefix, digest))
    return Found(_read(grant), session_id.decode(), idle == b"1") if grant and session_id else None


async def every(link: Link, session: str) -> dict[bytes, Grant] | None:
    """The grants by digest, or None if there is no such session."""
    prefix = keys.session(session)
    exists, flat = await link.send(
        prefix, (b"EXISTS", prefix + keys.HEAD), (b"HGETALL", prefix + keys.TOKENS)
    )
    return {digest: _read(grant) for digest, grant in pairs(flat)} if exists else None


async def remove(link: Link, session: str, digests: list[bytes]) -> None:
    if digests:
        prefix = keys.session(session)
        await link.send_durably(prefix, (b"HDEL", prefix + keys.TOKENS, *digests))


async def revoke(link: Link, session: str, grants: dict[bytes, Grant], receipt: str) -> bool:
    """Whether anything was revoked under this receipt, now or before."""
    prefix = keys.session(session)
    arguments: list[bytes | str] = []
    for digest, grant in grants.items():
        event = {"type": "token_revoked", "by": "owner", "client": grant.client, "token_id": grant.id}
        arguments += [digest, *events.stored(event, receipt)]
    return bool((await link.send_durably(prefix, _REVOKE(prefix, receipt, *arguments)))[0])
