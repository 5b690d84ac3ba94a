"""Takes snapshots between writes, and stages them off the path of requests."""

import asyncio
import logging

from gradwire.dtypes import Tensor
from gradwire.errors import Error
from gradwire_workers.engine.cache import Cache
from gradwire_workers.engine.compute import Compute
from gradwire_workers.engine.resident import Resident
from gradwire_workers.engine.turns import Turns
from gradwire_workers.redis.link import Link
from gradwire_workers.runtime.tasks import Tasks
from gradwire_workers.session.entry import Entry, snapshot
from gradwire_workers.store import journal
from gradwire_workers.store.blobs.base import BlobStore
from gradwire_workers.store.blobs.payload import Payload

_log = logging.getLogger("gradwire.snapshots")

_LARGE_BYTES = 16 << 20


class Snapshots:
    def __init__(self, link: Link, blobs: BlobStore, compute: Compute, cache: Cache, turns: Turns) -> None:
        self._blobs = blobs
        self._link = link
        self._compute = compute
        self._cache = cache
        self._turns = turns
        self.tasks = Tasks()
        # Each copy doubles its session's memory until it is staged.
        self._copies = {True: asyncio.Semaphore(2), False: asyncio.Semaphore(32)}

    def request(self, name: str, resident: Resident) -> None:
        if not resident.snapshot_queued and resident.log_bytes:
            resident.snapshot_queued = True
            self.tasks.start(self._in_turn(name, resident, resident.log_bytes))

    async def take(self, name: str, resident: Resident) -> None:
        """Copies the session, whose turn the caller holds, and starts `resident.installing`."""
        if resident.installing or not resident.log_bytes:
            return
        entry, body = await self._compute.call(
            resident.footprint, snapshot, resident.session, resident.arrays
        )
        place = (resident.head, resident.position, resident.log_bytes)
        resident.installing = self.tasks.start(self._install(name, resident, entry, body, *place))

    async def _in_turn(self, name: str, resident: Resident, log_bytes: int) -> None:
        try:
            async with self._copies[resident.footprint > _LARGE_BYTES]:
                await self._turns.take(name)
                try:
                    # A shorter log means that a write which could not wait has had one taken meanwhile.
                    if self._cache.residents.get(name) is resident and resident.log_bytes >= log_bytes:
                        await self.take(name, resident)
                finally:
                    self._turns.release(name)
                if resident.installing:
                    await resident.installing
        finally:
            resident.snapshot_queued = False

    async def _install(
        self,
        name: str,
        resident: Resident,
        entry: Entry,
        body: Tensor,
        head: str,
        position: int,
        log_bytes: int,
    ) -> None:
        payload = Payload(self._blobs, name, body)
        try:
            await journal.install(self._link, name, head, position, entry, payload)
            resident.log_bytes -= log_bytes
            self._compute.counts["snapshots"] += 1
        except journal.HeadMoved:
            resident.log_bytes -= log_bytes  # the session is gone, or has a later snapshot
        except Error as error:
            _log.warning(
                "a snapshot failed, and will be tried again", extra={"session": name, "why": error.detail}
            )
        finally:
            resident.installing = None
            await payload.discard()
