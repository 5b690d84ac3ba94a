"""Where a deployment keeps its bodies: which store gets each, and when each is removed."""

import asyncio
import logging
import math
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from gradwire.dtypes import Tensor
from gradwire.errors import Error, Invalid, NoRoom, Unavailable
from gradwire_workers.redis.link import Link
from gradwire_workers.redis.script import Call
from gradwire_workers.runtime.discovery import classes_by_name
from gradwire_workers.runtime.schema import quoted
from gradwire_workers.runtime.tasks import Tasks
from gradwire_workers.store.blobs import ledger, pairing, redis
from gradwire_workers.store.blobs.base import IN_REDIS, Blob, BlobStore, Unreadable, Upload
from gradwire_workers.store.blobs.room import Room, disk_is_full

_log = logging.getLogger("gradwire.blobs")

SWEEP_S = 10
ORPHAN_S = 30  # A younger blob is most likely about to be committed. Sweeping it would only cost a retry.
_HASHED_ON_THE_LOOP_BYTES = 1 << 20


def open_store(address: str) -> BlobStore | None:
    """The store that `--blobs` names, or None for Redis."""
    if address == IN_REDIS:
        return None
    stores = classes_by_name(__name__.rpartition(".")[0], BlobStore)  # type: ignore[type-abstract]
    scheme = address.partition("://")[0] if "://" in address else "folder"
    if scheme not in stores or not address:
        raise Invalid(
            f"--blobs is `redis`, a folder or s3://BUCKET/PREFIX, and not {quoted(scheme + '://...')}"
        )
    return stores[scheme](address)


class _Refused(Upload):
    """An upload with no room. It fails only when it is needed, so a repeat of a write is still answered."""

    id = ""

    def advance(self, filled: int) -> None:
        pass

    async def finish(self) -> list[Call]:
        raise disk_is_full()

    async def stop(self) -> None:
        pass


class Blobs:
    def __init__(self, link: Link, outside: BlobStore | None, redis_folder: Path | None = None) -> None:
        self.link = link
        self.outside = outside
        self.room = Room(link, outside, redis_folder)
        self.tasks = Tasks()
        self._listed: set[str] = set()
        self._mismatch: str | None = None

    def store_for(self, size: int) -> str:
        return self.outside.name if self.outside and size >= self.outside.least_bytes else IN_REDIS

    def upload(self, store: str, session: str, data: Tensor, urgent: bool) -> Upload:
        if not self.room.claim_disk(data.size):
            return _Refused()
        if store == IN_REDIS:
            return redis.ChunkUpload(self.link, session, data)
        return self._named(store).upload(ledger.new_id(session), data, urgent)

    async def discard(self, upload: Upload, in_doubt: bool) -> None:
        """Frees an upload. If a commit that names it is `in_doubt`, Redis decides whether it may go."""
        await upload.stop()
        if isinstance(upload, redis.ChunkUpload):
            await upload.discard()
        elif self.outside and upload.id and in_doubt:
            await self.outside.remove(await ledger.condemn(self.link, [upload.id]))
        elif self.outside and upload.id:
            await self.outside.recycle([upload.id])

    async def load(self, session: str, blob: Blob) -> Tensor:
        """A blob's bytes, once they are known to be the ones that were stored."""
        if blob.inline is not None:
            data = np.frombuffer(blob.inline, np.uint8)
        elif blob.store == IN_REDIS:
            data = await redis.load(self.link, session, blob)
        else:
            data = await self._named(blob.store).load(blob)
        if data.size <= _HASHED_ON_THE_LOOP_BYTES:
            checksum = xxhash.xxh3_64_intdigest(data.data)
        else:
            checksum = await asyncio.to_thread(lambda: xxhash.xxh3_64(data.data).intdigest())
        if checksum != blob.checksum:
            raise Unreadable(f"blob {blob.id or 'in the log'} fails its checksum")
        return data

    async def release(self, blob_ids: Sequence[str], *, erase: bool) -> None:
        """Gives up blobs that a durable script has freed. With `erase`, no spare file keeps their bytes."""
        if self.outside is None:
            return
        with suppress(Unavailable):  # The sweeper will find them.
            if erase:
                await self.outside.remove(blob_ids)
                await self.drop_spares()
            elif blob_ids:
                await self.outside.recycle(blob_ids)

    async def drop_spares(self) -> None:
        if self.outside:
            await self.outside.drop_spares(everything=True)
        self.room.measure_again()

    async def sweep(self) -> None:
        """Removes the blobs that a crash left: uploaded and never committed, or freed and not removed."""
        if self.outside is None:
            return
        listing = {
            name: written for name, written in (await self.outside.listing()).items() if ledger.is_id(name)
        }
        mismatch = await pairing.mismatch(self.link, self.outside)
        if mismatch and mismatch != self._mismatch:
            _log.error("no blob is swept", extra={"why": mismatch})
        self._mismatch = mismatch
        if mismatch:
            return
        if listing.keys() != self._listed:
            with suppress(NoRoom):  # On a full disk, sweeping is what makes room.
                await pairing.raise_generation(self.link, self.outside)
                self._listed = set(listing)
        old = [blob_id for blob_id, written in listing.items() if written < time.time() - ORPHAN_S]
        await self.outside.remove(await ledger.condemn(self.link, old))

    async def describe(self) -> dict[str, Any]:
        """The room that is left. None stands for no limit that this process can see."""
        in_redis = await self.link.free_bytes()
        on_disk = self.room.free_disk_bytes()
        return {
            "blobs": self.outside.name if self.outside else IN_REDIS,
            "redis_used_bytes": self.link.used_bytes,
            "redis_free_bytes": max(0, int(in_redis)) if math.isfinite(in_redis) else None,
            "disk_free_bytes": int(on_disk) if math.isfinite(on_disk) else None,
        }

    def _named(self, store: str) -> BlobStore:
        if self.outside is None:
            raise Error(f"this session has blobs in a {store} store; start every process with its --blobs")
        return self.outside
