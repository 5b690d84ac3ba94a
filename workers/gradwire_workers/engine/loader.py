"""Rebuilds a session from its snapshot and log. Recovery, failover and undoing a bad step are all this."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Sequence
from itertools import zip_longest

from gradwire import codec
from gradwire.dtypes import Tensor
from gradwire_workers.commands.footprint import footprint
from gradwire_workers.engine.cache import Cache
from gradwire_workers.engine.compute import Compute
from gradwire_workers.engine.resident import Resident
from gradwire_workers.redis.link import Link
from gradwire_workers.session.arrays import Arrays, Inputs
from gradwire_workers.session.entry import Entry, apply_effects
from gradwire_workers.session.state import Session
from gradwire_workers.store import journal
from gradwire_workers.store.blobs.base import Unreadable
from gradwire_workers.store.blobs.stores import Blobs
from gradwire_workers.store.records import Record

_DECODING_WEIGHT_BYTES = 16 << 10  # Reading one record's metadata takes as long as work on this many bytes.


async def load(blobs: Blobs, compute: Compute, cache: Cache, name: str, with_arrays: bool) -> Resident | None:
    """The session as committed. Only one loaded `with_arrays` joins the cache."""
    stored = await journal.load(blobs.link, name)
    if stored is None:
        return None
    final, _ = await metadata(compute, stored.records)
    receipts = OrderedDict(stored.receipts)
    resident = Resident(final, Arrays(compute.backend), stored.head, stored.position, receipts)
    resident.deadline = stored.deadline
    if not with_arrays:
        return resident
    resident.footprint = footprint(final)
    for record in stored.records[stored.has_snapshot :]:
        resident.log.add(record.blob, resident.footprint)
        resident.logging_since = time.time()
    await cache.reserve(name, resident.footprint)
    try:
        await replay(blobs, compute, name, stored.records, resident.arrays, resident.footprint)
    except Unreadable as error:
        # Another worker's snapshot may have freed the blob since the log was read.
        again = await journal.load(blobs.link, name)
        if again is None or again.records[0] != stored.records[0]:
            raise journal.HeadMoved from None
        raise journal.damaged(name, error) from None
    compute.counts.update(loads=1, replayed_entries=len(stored.records))
    cache.keep(name, resident)
    return resident


async def replay(
    blobs: Blobs,
    compute: Compute,
    name: str,
    records: Sequence[Record],
    arrays: Arrays,
    weight_bytes: int,
    session: Session | None = None,
) -> Session:
    """Applies records to `arrays`, from `session` on or from nothing. It reads one body ahead."""

    async def body_of(record: Record) -> Tensor | None:
        return await blobs.load(name, record.blob) if record.blob else None

    session = session or Session()
    body = await body_of(records[0]) if records else None
    for record, following in zip_longest(records, records[1:]):
        # On a thread however small, since a long replay must not hold up other sessions.
        applying = asyncio.ensure_future(
            compute.in_thread(weight_bytes, _replay, session, record.entry, body, arrays)
        )
        try:
            body = await body_of(following) if following else None
        finally:
            session = await applying
    return session


async def damaged_placeholder(link: Link, compute: Compute, name: str) -> Resident:
    """As much of a damaged session as it takes to replace it."""
    session_id, head = await journal.identify(link, name)
    return Resident(Session(session_id), Arrays(compute.backend), head)


async def metadata(compute: Compute, records: Sequence[Record]) -> tuple[Session, dict[int, int]]:
    """The session that the records make, and how many of them it takes to reach the end of each version."""
    return await compute.call(len(records) * _DECODING_WEIGHT_BYTES, _metadata, records)


def _metadata(records: Sequence[Record]) -> tuple[Session, dict[int, int]]:
    session = Session()
    ends = {}
    for count, record in enumerate(records, 1):
        session = record.entry.after(session)
        ends[session.version] = count
    return session, ends


def _replay(session: Session, entry: Entry, body: Tensor | None, arrays: Arrays) -> Session:
    session = entry.after(session)
    tensors = {} if body is None else codec.by_field(codec.decode(body)[1], entry.field)
    pending = apply_effects(session, entry.effects, arrays, Inputs(arrays.backend, tensors, body))
    arrays.backend.run([update for _, update in pending])
    return session
