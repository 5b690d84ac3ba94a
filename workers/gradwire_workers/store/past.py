"""Reads and rewrites the segments that hold a session's kept versions."""

from dataclasses import dataclass

import msgspec

from gradwire_workers.redis import keys
from gradwire_workers.redis.link import Link
from gradwire_workers.session.entry import Entry
from gradwire_workers.store import journal, session_scripts
from gradwire_workers.store.blobs.base import Unreadable
from gradwire_workers.store.blobs.payload import Payload
from gradwire_workers.store.records import Record, Segment, encode


@dataclass(slots=True)
class Listed:
    segments: list[Segment]  # oldest first
    trimmed: int  # where the log began
    updated: float  # the time of the session's last write


async def segments(link: Link, name: str, session_id: str, since: int = 0, most: int = -1) -> Listed:
    """The segments that may hold versions from `since` on. It raises `HeadMoved` if the session has gone."""
    prefix = keys.session(name)
    look = (b"HMGET", prefix + keys.HEAD, b"id", b"trimmed", b"updated")
    (_, trimmed, updated), members, (found, *_) = await link.transfer(
        prefix, look, (b"ZRANGEBYSCORE", prefix + keys.PAST, since, b"+inf", b"LIMIT", 0, most), look
    )
    if found != session_id.encode():
        raise journal.HeadMoved
    try:
        return Listed([*map(Segment.of_member, members)], int(trimmed), float(updated))
    except msgspec.DecodeError:
        raise journal.damaged(name, "its kept versions cannot be listed") from None


async def records(link: Link, name: str, segment: Segment) -> list[Record]:
    """It raises `Unreadable` if the segment has been dropped."""
    prefix = keys.session(name)
    (stored,) = await link.transfer(prefix, (b"LRANGE", prefix + keys.SEGMENT + segment.id, 0, -1))
    if not stored:
        raise Unreadable(f"the records of kept version {segment.last} are missing")
    return [*map(Record.load, stored)]


async def drop(link: Link, name: str, old: Segment) -> list[str]:
    """Like `split`, it returns the ids of the freed blobs, or raises `HeadMoved` if `old` has gone."""
    prefix = keys.session(name)
    header = {"old": old.member(), "drop": True}
    return await journal.run_script(link, prefix, session_scripts.SPLIT(prefix, encode(header)), None)


async def split(
    link: Link, name: str, old: Segment, version: int, entry: Entry, payload: Payload, is_last: bool
) -> list[str]:
    """Gives the oldest kept version in `old` a snapshot of its own. After the last one, `old` is dropped."""
    prefix = keys.session(name)
    blob = await payload.stage()
    new = Segment(version, blob.size, "single")
    header = {"old": old.member(), "drop": is_last, "new": journal.segment_header(new, blob)}
    call = session_scripts.SPLIT(prefix, encode(header), Record(entry, blob).dump(new.id))
    return await journal.run_script(link, prefix, call, payload)


async def note_tidied(link: Link, name: str, session_id: str, head: str, listed: Listed) -> None:
    prefix = keys.session(name)
    header = {"id": session_id, "head": head, "trimmed": listed.trimmed}
    await link.send(prefix, session_scripts.TIDIED(prefix, encode(header)))
