"""Takes snapshots between writes, and stores them off the path of requests."""

import asyncio
import copy
import logging
import time
from contextlib import suppress
from dataclasses import dataclass

from gradwire.dtypes import Tensor
from gradwire.errors import Error
from gradwire_workers.engine import log_size
from gradwire_workers.engine.cache import Cache
from gradwire_workers.engine.compute import Compute
from gradwire_workers.engine.log_size import LogSize
from gradwire_workers.engine.resident import Resident
from gradwire_workers.engine.tidier import Tidier
from gradwire_workers.engine.turns import Turns
from gradwire_workers.runtime.tasks import Tasks
from gradwire_workers.session import kept
from gradwire_workers.session.entry import Entry, snapshot
from gradwire_workers.session.state import Session
from gradwire_workers.store import journal
from gradwire_workers.store.blobs.base import IN_REDIS
from gradwire_workers.store.blobs.payload import Payload
from gradwire_workers.store.blobs.stores import Blobs
from gradwire_workers.store.records import Segment

_log = logging.getLogger("gradwire.snapshots")

_LARGE_BYTES = 16 << 20
COMPACT_S = 30


@dataclass(slots=True)
class _Taken:
    """A copy of a session, and the place in its log that it stands for."""

    entry: Entry
    body: Tensor
    session: Session
    head: str
    position: int
    log: LogSize
    time: float


def compact_at(resident: Resident, session: Session, entry_bytes: int, footprint: int, now: float) -> float:
    """When a write makes the session due for a snapshot, however short its log is by then. 0 is never."""
    if session.policy.settings.federation and resident.position:
        # The log holds clients' own updates, so its age counts, even while the session is busy.
        return (resident.logging_since or now) + COMPACT_S
    is_worth_it = resident.position and resident.log.cost + entry_bytes > footprint // 10
    return now + COMPACT_S if is_worth_it else 0


class Snapshots:
    def __init__(self, blobs: Blobs, compute: Compute, cache: Cache, turns: Turns, tidier: Tidier) -> None:
        self._tidier = tidier
        self._blobs = blobs
        self._compute = compute
        self._cache = cache
        self._turns = turns
        self.tasks = Tasks()
        # Each copy doubles its session's memory until it is stored.
        self._large_copies = asyncio.Semaphore(2)
        self._small_copies = asyncio.Semaphore(32)

    def are_in_redis(self, footprint: int) -> bool:
        return self._blobs.store_for(footprint) == IN_REDIS

    def is_due(self, resident: Resident, entry_cost: int) -> bool:
        footprint = resident.footprint
        allowance = self._cache.log_allowance_bytes
        return log_size.is_snapshot_due(
            resident.log.cost, entry_cost, footprint, allowance, self.are_in_redis(footprint)
        )

    def must_wait(self, resident: Resident, entry_bytes: int) -> bool:
        footprint = resident.footprint
        return log_size.must_wait_for_snapshot(
            resident.log.cost, entry_bytes, footprint, self.are_in_redis(footprint)
        )

    def request(self, name: str, resident: Resident) -> None:
        """Has one taken when the session's turn comes."""
        if not resident.snapshot_queued and resident.log.cost:
            resident.snapshot_queued = True
            self.tasks.start(self._in_turn(name, resident, resident.log.cost))

    async def take(self, name: str, resident: Resident) -> None:
        """Copies the session, whose turn the caller holds, and starts `resident.installing`."""
        if resident.installing or not resident.log.cost:
            return
        entry, body = await self._compute.call(
            resident.footprint, snapshot, resident.session, resident.arrays
        )
        log = copy.copy(resident.log)
        taken = _Taken(entry, body, resident.session, resident.head, resident.position, log, time.time())
        resident.installing = self.tasks.start(self._install(name, resident, taken))

    async def take_and_wait(self, name: str, resident: Resident) -> None:
        await self.take(name, resident)
        if resident.installing:
            await asyncio.shield(resident.installing)

    async def _in_turn(self, name: str, resident: Resident, cost: int) -> None:
        try:
            async with self._large_copies if resident.footprint > _LARGE_BYTES else self._small_copies:
                await self._turns.take(name)
                try:
                    # A shorter log means that a write which could not wait has had one taken meanwhile.
                    if self._cache.residents.get(name) is resident and resident.log.cost >= cost:
                        await self.take(name, resident)
                finally:
                    self._turns.release(name)
                if resident.installing:
                    await resident.installing
        finally:
            resident.snapshot_queued = False

    async def _install(self, name: str, resident: Resident, taken: _Taken) -> None:
        payload = Payload(self._blobs, name, taken.body, urgent=False)
        try:
            await payload.stage()
            segment = _segment(resident, taken)  # It is decided this late since a label may have moved on.
            try:
                freed = await journal.install(
                    self._blobs.link, name, taken.head, taken.position, taken.entry, payload, segment
                )
                self._compute.counts["snapshots"] += 1
            except journal.HeadMoved:  # The session is gone, or has a later snapshot.
                freed = []
            resident.log.subtract(taken.log)
            resident.logging_since = taken.time if resident.log.cost else 0.0
            await self._blobs.release(freed, erase=False)
            if segment:
                with suppress(journal.HeadMoved):
                    await self._tidier.tidy(name, resident.session, resident.head)
        except Error as error:
            _log.warning(
                "a snapshot failed, and will be tried again", extra={"session": name, "why": error.detail}
            )
        finally:
            resident.installing = None
            payload.release()


def _segment(resident: Resident, taken: _Taken) -> Segment | None:
    """What the log before a snapshot must become, if a version from before it is kept."""
    older = [version for version in kept.older(resident.session) if version < taken.session.version]
    if not older:
        return None
    is_federated = taken.session.policy.settings.federation is not None
    return Segment(older[-1], resident.footprint + taken.log.size, "federated" if is_federated else "log")
