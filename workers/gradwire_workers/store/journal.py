"""Reads and writes one session's snapshot and log."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from gradwire.errors import Damaged, Error, KeyReused, Unavailable
from gradwire_workers.commands.messages import Command
from gradwire_workers.federation.scores import Scores
from gradwire_workers.redis import keys
from gradwire_workers.redis.link import Link
from gradwire_workers.redis.replies import pairs
from gradwire_workers.redis.script import Call
from gradwire_workers.runtime.schema import quoted
from gradwire_workers.session.entry import Entry
from gradwire_workers.session.state import FORMAT
from gradwire_workers.store import events, index, scores, session_scripts
from gradwire_workers.store.blobs.base import IN_REDIS, Blob, Unreadable
from gradwire_workers.store.blobs.payload import Payload
from gradwire_workers.store.blobs.redis import chunk_count
from gradwire_workers.store.records import HEAD_LENGTH, Receipt, Record, Segment, decode_receipt, encode
from gradwire_workers.store.rows import Rows

RECEIPT_S = 15 * 60


class HeadMoved(Exception):
    """The session in Redis is no longer the one that this worker built on."""


class Withdrawn(Unavailable):
    """The dispatcher has given up this attempt, or passed the command to another worker."""

    code = "withdrawn"


class Unstaged(Unavailable):
    code = "unstaged"

    def __init__(self, detail: str = "the store lost or gave up part of the upload; send it again") -> None:
        super().__init__(detail)


class Ticket(NamedTuple):
    """A dispatched write commits only while the ticket in Redis names its attempt."""

    id: str
    attempt: str


@dataclass(slots=True)
class Stored:
    """A session as Redis holds it. `records` starts with the snapshot, if there is one."""

    head: str
    position: int
    has_snapshot: bool
    records: list[Record]
    receipts: dict[str, Receipt]
    deadline: float  # Its entry among the fleet's deadlines, or 0.


@dataclass(slots=True)
class Write:
    """A log entry that takes the session from head `base` to `head`. At position 1 it starts afresh."""

    head: str
    position: int
    entry: Entry
    fields: dict[str, Any]  # for the head's hash, where lists and long polls read them
    key: str
    receipt: Receipt
    forget: list[str]
    history: dict[str, Any] | None
    events: Sequence[dict[str, Any]] = ()
    scores: Scores | None = None
    base: str = ""
    payload: Payload | None = None
    ticket: Ticket | None = None
    rows: Rows | None = None  # What a new session starts with: from a backup, or the one that it replaces.
    restores: bool = False  # It is from a backup, so the replaced session's revocations and events stay.
    past: Sequence[tuple[Segment, Record]] = ()  # A backup's kept versions. Their bodies are staged.


def damaged(name: str, what: object) -> Damaged:
    return Damaged(f"session {quoted(name)} is damaged ({what}); delete it, or replace it from a checkpoint")


async def load(link: Link, name: str) -> Stored | None:
    prefix = keys.session(name)
    head_key = prefix + keys.HEAD
    log_key = prefix + keys.LOG
    receipts_key = prefix + keys.RECEIPTS
    # A full Redis refuses MULTI, and a script would copy the log. So these reads are not atomic, and the
    # last one checks that no write came between them.
    flat, log, receipts, again = await link.send_durably(
        prefix,
        (b"HGETALL", head_key),
        (b"LRANGE", log_key, 0, -1),
        (b"HGETALL", receipts_key),
        (b"HMGET", head_key, b"head", b"trimmed"),
    )
    head = dict(pairs(flat))
    if [head.get(b"head"), head.get(b"trimmed")] != again:
        raise HeadMoved
    if not head:
        return None
    try:
        stored_format = int(head[b"format"])
        if stored_format > FORMAT:
            raise Error(f"session {quoted(name)} has format {stored_format}, which needs a newer gradwire")
        token = head[b"head"].decode()
        position = int(head[b"position"])
        trimmed = int(head[b"trimmed"])
        deadline = float(head.get(b"deadline", 0))
    except KeyError, ValueError:
        raise damaged(name, "its head cannot be read") from None
    stored = [head.get(b"snapshot", b""), *log] if trimmed else log
    if len(log) != position - trimmed or stored[-1][:HEAD_LENGTH] != token.encode():
        raise damaged(name, "its log does not reach its head")
    try:
        records = [*map(Record.load, stored)]
        known = [(key.decode(), decode_receipt(packed)) for key, packed in pairs(receipts)]
    except (Unreadable, msgspec.DecodeError) as error:
        raise damaged(name, error) from None
    by_age = dict(sorted(known, key=lambda item: item[1].time))
    return Stored(token, position, bool(trimmed), records, by_age, deadline)


async def identify(link: Link, name: str) -> tuple[str, str]:
    """The session's id and head, which are empty if there is none. It reads nothing that could be damaged."""
    prefix = keys.session(name)
    ((session_id, head),) = await link.send(prefix, (b"HMGET", prefix + keys.HEAD, b"id", b"head"))
    return (session_id or b"").decode(), (head or b"").decode()


async def has_applied(link: Link, command: Command) -> bool:
    prefix = keys.session(command.session)
    (stored,) = await link.send(prefix, (b"HGET", prefix + keys.RECEIPTS, command.key))
    return stored is not None and decode_receipt(stored).sequence == command.sequence


async def confirm(link: Link, name: str, head: str) -> None:
    """Raises `HeadMoved` unless `head` is still the session's."""
    prefix = keys.session(name)
    if (await link.send_durably(prefix, (b"HGET", prefix + keys.HEAD, b"head"))) != [head.encode()]:
        raise HeadMoved


async def commit(link: Link, name: str, write: Write) -> list[str]:
    """Like the other writes here, it returns the ids of the blobs outside Redis that it freed."""
    prefix = keys.session(name)
    payload = write.payload
    # Every write records the format, so that an older release refuses a session that this one has changed.
    fields = write.fields | {"format": FORMAT}
    if write.position == 1:
        fields["trimmed"] = 0
    header = _header(write.head, write.position, payload, write.ticket)
    header["base"] = write.base
    header["fields"] = [part for item in fields.items() for part in item]
    if write.key:
        header["key"] = write.key
    if write.forget:
        header["forget"] = write.forget
    if write.history:
        header["history"] = write.history["version"]
    if write.events:
        header["events"] = [events.stored(event, write.head) for event in write.events]
    if write.scores:
        header["scores"] = scores.row_of(write.scores)
    record = Record(write.entry, payload.blob if payload else None).dump(write.head)
    if write.restores:
        header["restores"] = True
    rows = write.rows.flat() if write.rows else []
    if write.past:
        header["past"] = [segment_header(segment, snapshot.blob) for segment, snapshot in write.past]
        rows += [snapshot.dump(segment.id) for segment, snapshot in write.past]
    call = session_scripts.COMMIT(
        prefix, encode(header), record, encode(write.receipt), encode(write.history), *rows
    )
    verdict, freed = await _run(link, prefix, call, payload)
    if write.scores and verdict == b"trim":
        with suppress(Error):  # The write stands, and the next one with scores trims.
            await scores.trim(link, name, write.head, write.scores.kind)
    return freed


async def install(
    link: Link, name: str, head: str, position: int, entry: Entry, payload: Payload, segment: Segment | None
) -> list[str]:
    """Makes a snapshot taken at `head` the session's, and frees the log up to there.

    That log becomes `segment` instead, unless an earlier one has the version that it is for.
    """
    prefix = keys.session(name)
    record = Record(entry, await payload.stage()).dump(head)
    header = _header(head, position, payload) | (segment_header(segment, None) if segment else {})
    return await run_script(link, prefix, session_scripts.INSTALL(prefix, encode(header), record), payload)


async def delete(
    link: Link, name: str, session_id: str | None, key: str, ticket: Ticket | None, expires: str | None
) -> list[str] | None:
    """None if there is no such session, and `key` has not deleted one before. It reads no state.

    With `expires`, it raises `HeadMoved` unless the session is still to expire at that time.
    """
    prefix = keys.session(name)
    (found, deadline), deleted_id = await link.send_durably(
        prefix, (b"HMGET", prefix + keys.HEAD, b"id", b"deadline"), (b"GET", prefix + keys.DELETED + key)
    )
    if deleted_id:
        if session_id not in (None, deleted_id.decode()):
            raise KeyReused("this Idempotency-Key deleted a session with another id; give each write its own")
        return []
    if found is None or session_id not in (None, found.decode()):
        return None
    header = _header("", 0, None, ticket) | {"id": found.decode(), "remember_s": RECEIPT_S}
    if key:
        header["key"] = key
    if expires:
        header["expires"] = expires
    freed = await run_script(link, prefix, session_scripts.DELETE(prefix, encode(header)), None)
    await index.remove(link, name, found.decode())
    await index.remove_deadline(link, name, float(deadline or 0))
    return freed


def segment_header(segment: Segment, body: Blob | None) -> dict[str, Any]:
    return {"segment": segment.member(), "last": segment.last, **_blob_header(body)}


def _blob_header(blob: Blob | None) -> dict[str, Any]:
    if blob is None or blob.inline is not None:
        return {}
    return {"blob": blob.id, "chunks": chunk_count(blob.size) if blob.store == IN_REDIS else 0}


def _header(
    head: str, position: int, payload: Payload | None, ticket: Ticket | None = None
) -> dict[str, Any]:
    header = {"head": head, "position": position, **_blob_header(payload.blob if payload else None)}
    if ticket:
        header["ticket"], header["attempt"] = ticket
    return header


async def run_script(link: Link, prefix: str, call: Call, payload: Payload | None) -> list[str]:
    """Runs one of `session_scripts`, and returns the ids of the blobs that it freed."""
    _, freed = await _run(link, prefix, call, payload)
    return freed


async def _run(link: Link, prefix: str, call: Call, payload: Payload | None) -> tuple[bytes, list[str]]:
    """The verdict and the freed ids, unless the verdict is a refusal, which it raises."""
    last_chunk = await payload.finish() if payload else []
    if last_chunk:
        # In a transaction, so that Redis writes both to its file at once and syncs once.
        *_, replies = await link.send_durably(prefix, (b"MULTI",), *last_chunk, call, (b"EXEC",))
    else:
        replies = await link.send_durably(prefix, call)
    verdict, *freed = replies[-1]
    if verdict == b"moved":
        raise HeadMoved
    if verdict == b"withdrawn":
        raise Withdrawn("the command was passed to another worker")
    if verdict == b"unstaged":
        raise Unstaged
    if payload:
        payload.is_adopted = True
    return verdict, [blob_id.decode() for blob_id in freed]
