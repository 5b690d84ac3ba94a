"""What can be told of sessions without a worker: their list, counters, history and deadlines.

The list and the deadlines lie in another Cluster slot than the sessions, so they cannot change in a commit.
An entry is written before the commit that needs it, and is checked against the session when it is read.
"""

import asyncio
import time
from typing import Any, NamedTuple

import msgspec

from gradwire.errors import Damaged
from gradwire_workers.redis import keys
from gradwire_workers.redis.link import Link
from gradwire_workers.runtime.schema import quoted
from gradwire_workers.store import scores

_SCAN = 2000
ABANDONED_S = 300  # an entry this old, with no session, is from a creation that will never commit


class _Summary(msgspec.Struct):
    id: str
    created: float = 0.0
    optimizer: str = ""
    parameter_count: int = 0
    state_bytes: int = 0
    mode: str | None = None


async def add(link: Link, name: str, session_id: str) -> None:
    await link.send_durably(keys.FLEET, (b"ZADD", keys.SESSIONS, 0, f"{name}\0{session_id}"))


async def remove(link: Link, name: str, session_id: str) -> None:
    await link.send(keys.FLEET, (b"ZREM", keys.SESSIONS, f"{name}\0{session_id}"))


async def page(link: Link, after: str, search: str, limit: int) -> tuple[list[dict[str, Any]], str | None]:
    """Up to `limit` sessions whose names follow `after` and hold `search`, and the next page's cursor."""
    found: list[dict[str, Any]] = []
    start = f"({after}\1".encode()
    wanted = search.casefold()
    while len(found) <= limit:
        count = _SCAN if search else limit + 1
        (members,) = await link.send(
            keys.FLEET, (b"ZRANGEBYLEX", keys.SESSIONS, start, b"+", b"LIMIT", 0, count)
        )
        if not members:
            return found, None
        matching = [m for m in members if wanted in m.partition(b"\0")[0].decode().casefold()]
        taken = matching[: limit + 1 - len(found)]
        found += filter(None, await asyncio.gather(*(describe(link, *m.decode().split("\0")) for m in taken)))
        start = b"(" + (taken if len(taken) < len(matching) else members)[-1]
    return found[:limit], found[limit - 1]["name"]


async def describe(link: Link, name: str, session_id: str) -> dict[str, Any] | None:
    """A session as the list shows it. An old entry that has no session is removed."""
    prefix = keys.session(name)
    call = (b"HMGET", prefix + keys.HEAD, b"id", b"summary", b"version", b"step", b"updated")
    try:
        ((current, summary, version, step, updated),) = await link.send_durably(prefix, call)
        if current == session_id.encode():
            described = msgspec.structs.asdict(msgspec.json.decode(summary, type=_Summary))
            counters = {"version": max(0, int(version)), "step": int(step), "updated": float(updated)}
            return {"name": name, **described, **counters}
    except Damaged, msgspec.DecodeError, TypeError, ValueError:
        # It stays in the list, so that its owner can find it and replace it.
        blank = msgspec.structs.asdict(_Summary(session_id))
        return {"name": name, **blank, "version": 0, "step": 0, "updated": 0.0, "damaged": True}
    if int(session_id[:9], 16) < time.time() - ABANDONED_S:
        await remove(link, name, session_id)
    return None


class Place(NamedTuple):
    """Where a session is, for those who wait on it."""

    id: str
    version: int  # -1 until it has parameters
    turn: str  # empty until a write records it


async def place(link: Link, name: str) -> Place | None:
    prefix = keys.session(name)
    call = (b"HMGET", prefix + keys.HEAD, b"id", b"version", b"turn")
    ((session_id, version, turn),) = await link.send(prefix, call)
    return None if session_id is None else Place(session_id.decode(), int(version), (turn or b"").decode())


async def history(
    link: Link, name: str, after: int, limit: int
) -> tuple[list[dict[str, Any]], int | None] | None:
    """The records of up to `limit` versions above `after`, and the cursor for the next page."""
    prefix = keys.session(name)
    key = prefix + keys.HISTORY
    exists, first = await link.send_durably(
        prefix,
        (b"EXISTS", prefix + keys.HEAD),
        (b"ZRANGEBYSCORE", key, f"({after}", b"+inf", b"LIMIT", 0, limit + 1),
    )
    if not exists:
        return None
    records = _decode(name, first)
    last = records[limit - 1]["version"] if len(records) > limit else None
    if last is not None:
        # A version's posted metrics are records of their own, and must not be split between pages.
        (rest,) = await link.send(prefix, (b"ZRANGEBYSCORE", key, last, last))
        records = [r for r in records if r["version"] < last] + _decode(name, rest)
    merged: dict[int, dict[str, Any]] = {}
    for record in sorted(records, key=lambda record: (record["version"], record["time"])):
        earlier = merged.get(record["version"], {})
        metrics = earlier.get("metrics", {}) | record.get("metrics", {})
        merged[record["version"]] = record | earlier | {"metrics": metrics}
        if "abandoned" in earlier and "abandoned" in record:  # several rounds can end at one version
            merged[record["version"]]["abandoned"] = earlier["abandoned"] + record["abandoned"]
    for version, mean in (await scores.means(link, name, after, last)).items():
        if version in merged:  # A mean that is in the history already is of rows that have gone.
            merged[version] = mean | merged[version]
    return list(merged.values()), last


def _decode(name: str, records: list[bytes]) -> list[dict[str, Any]]:
    try:
        return [msgspec.msgpack.decode(record, type=dict[str, Any]) for record in records]
    except msgspec.DecodeError:
        raise Damaged(f"the history of session {quoted(name)} is damaged in Redis") from None


async def add_deadline(link: Link, name: str, at: float) -> None:
    await link.send_durably(keys.FLEET, (b"ZADD", keys.DEADLINES, at, f"{name}\0{at!r}"))


async def deadlines(link: Link, until: float) -> list[tuple[str, float]]:
    (members,) = await link.send(keys.FLEET, (b"ZRANGEBYSCORE", keys.DEADLINES, 0, until, b"LIMIT", 0, 1000))
    return [(name, float(at)) for name, at in (member.decode().split("\0") for member in members)]


async def remove_deadline(link: Link, name: str, at: float) -> None:
    if at:
        await link.send(keys.FLEET, (b"ZREM", keys.DEADLINES, f"{name}\0{at!r}"))
