"""Rebuilds a session from its snapshot and log. Recovery, failover and undoing a bad step are all this."""

from collections import OrderedDict

from gradwire import codec
from gradwire.dtypes import Tensor
from gradwire_workers.commands.footprint import footprint
from gradwire_workers.engine.cache import Cache
from gradwire_workers.engine.compute import Compute
from gradwire_workers.engine.resident import Resident, log_cost
from gradwire_workers.redis.link import Link
from gradwire_workers.session.arrays import Arrays, Inputs
from gradwire_workers.session.entry import Entry, apply_effects
from gradwire_workers.session.state import Session
from gradwire_workers.store import journal
from gradwire_workers.store.blobs import payload
from gradwire_workers.store.blobs.base import BlobStore, Unreadable


async def load(
    link: Link, blobs: BlobStore, compute: Compute, cache: Cache, name: str, with_arrays: bool
) -> Resident | None:
    """The session as committed. Only one loaded `with_arrays` joins the cache."""
    stored = await journal.load(link, name)
    if stored is None:
        return None
    final = await compute.call(len(stored.records) << 14, _metadata, stored)
    resident = Resident(
        final, Arrays(compute.backend), stored.head, stored.position, OrderedDict(stored.receipts)
    )
    if not with_arrays:
        return resident
    resident.footprint = footprint(final)
    log = stored.records[stored.has_snapshot :]
    resident.log_bytes = sum(log_cost(record.blob, resident.footprint) for record in log)
    await cache.reserve(name, resident.footprint)
    session = Session()
    for record in stored.records:
        try:
            body = await payload.load(blobs, name, record.blob) if record.blob else None
        except Unreadable as error:
            # Another worker's snapshot may have freed this blob since the log was read.
            again = await journal.load(link, name)
            if again is None or all(other.blob != record.blob for other in again.records):
                raise journal.HeadMoved from None
            raise journal.damaged(name, error) from None
        # On a thread however small, since a long replay must not hold up other sessions.
        session = await compute.in_thread(
            resident.footprint, _replay, session, record.entry, body, resident.arrays
        )
    compute.counts.update(loads=1, replayed_entries=len(stored.records))
    cache.keep(name, resident)
    return resident


async def damaged_placeholder(link: Link, compute: Compute, name: str) -> Resident:
    """As much of a damaged session as it takes to replace it."""
    session_id, head = await journal.identify(link, name)
    return Resident(Session(session_id), Arrays(compute.backend), head)


def _metadata(stored: journal.Stored) -> Session:
    session = Session()
    for record in stored.records:
        session = record.entry.after(session)
    return session


def _replay(session: Session, entry: Entry, body: Tensor | None, arrays: Arrays) -> Session:
    session = entry.after(session)
    tensors = {} if body is None else codec.by_field(codec.decode(body)[1], entry.field)
    pending = apply_effects(session, entry.effects, arrays, Inputs(arrays.backend, tensors))
    arrays.backend.run([update for _, update in pending])
    return session
