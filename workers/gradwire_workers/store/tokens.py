"""Participants' grants, each under the digest of its token. They are dropped with their session."""

import msgspec

from gradwire_workers.redis import keys
from gradwire_workers.redis.link import Link
from gradwire_workers.redis.script import Script

# ARGV: digest, grant, the most grants that a session may hold.
_ADD = Script(
    """
    if redis.call('EXISTS', HEAD) == 0 then return 'missing' end
    if redis.call('HEXISTS', TOKENS, ARGV[1]) == 1 then return 'ok' end
    if redis.call('HLEN', TOKENS) >= tonumber(ARGV[3]) then return 'full' end
    redis.call('HSET', TOKENS, ARGV[1], ARGV[2])
    return 'ok'"""
)
_REVOCATIONS_KEPT = 100_000
# ARGV: a receipt, then digests. A repeat succeeds, and spares the tokens that were made since.
_REVOKE = Script(
    f"""
    if redis.call('EXISTS', DELETED .. ARGV[1]) == 1 then return 1 end
    if #ARGV == 1 then return 0 end
    for i = 2, #ARGV do
      if redis.call('HDEL', TOKENS, ARGV[i]) == 1 then
        redis.call('ZADD', REVOKED, redis.call('TIME')[1], ARGV[i])
      end
    end
    redis.call('ZREMRANGEBYRANK', REVOKED, 0, -{_REVOCATIONS_KEPT + 1})
    redis.call('SET', DELETED .. ARGV[1], 1, 'EX', 900)
    return 1""",
    when_full=True,
)
_FIND = Script("return {redis.call('HGET', TOKENS, ARGV[1]), redis.call('HGET', HEAD, 'id')}", when_full=True)


class Grant(msgspec.Struct, frozen=True):
    id: str
    client: str
    created: float
    expires: float | None

    def is_live(self, now: float) -> bool:
        return self.expires is None or now < self.expires


_read = msgspec.json.Decoder(Grant).decode


async def add(link: Link, session: str, digest: str, grant: Grant, most: int) -> str:
    """Returns "ok", "missing" if there is no such session, or "full"."""
    prefix = keys.session(session)
    (outcome,) = await link.send_durably(prefix, _ADD(prefix, digest, msgspec.json.encode(grant), most))
    return str(outcome.decode())


async def find(link: Link, session: str, digest: str) -> tuple[Grant, str] | None:
    """The grant, and the id of the session that holds it."""
    prefix = keys.session(session)
    ((grant, session_id),) = await link.send(prefix, _FIND(prefix, digest))
    return (_read(grant), session_id.decode()) if grant and session_id else None


async def every(link: Link, session: str) -> dict[bytes, Grant] | None:
    """The grants by digest, or None if there is no such session."""
    prefix = keys.session(session)
    exists, flat = await link.send(
        prefix, (b"EXISTS", prefix + keys.HEAD), (b"HGETALL", prefix + keys.TOKENS)
    )
    return dict(zip(flat[::2], map(_read, flat[1::2]), strict=True)) if exists else None


async def remove(link: Link, session: str, digests: list[bytes]) -> None:
    if digests:
        prefix = keys.session(session)
        await link.send_durably(prefix, (b"HDEL", prefix + keys.TOKENS, *digests))


async def revoke(link: Link, session: str, digests: list[bytes], receipt: str) -> bool:
    """Whether anything was revoked under this receipt, now or before."""
    prefix = keys.session(session)
    return bool((await link.send_durably(prefix, _REVOKE(prefix, receipt, *digests)))[0])
