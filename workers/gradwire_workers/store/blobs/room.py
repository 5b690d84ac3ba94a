"""Whether there is room for a write: in Redis's memory, on its disk, and in the blob store."""

import math
import shutil
import time
from pathlib import Path

from gradwire.errors import NoRoom
from gradwire_workers.redis import keys
from gradwire_workers.redis.link import Link
from gradwire_workers.store.blobs.base import BlobStore

_SPARE_MEMORY_BYTES = 2 << 20
SPARE_DISK_BYTES = 16 << 20
_MEASURE_EVERY_S = 0.1


class Room:
    """`redis_folder` is where the built-in Redis writes its file. That Redis ends if its disk is full."""

    def __init__(self, link: Link, store: BlobStore | None, redis_folder: Path | None) -> None:
        self._link = link
        self._store = store
        self._redis_folder = redis_folder
        self._disk_bytes = math.inf
        self._measured_at = -math.inf

    def claim_disk(self, size: int, keep_bytes: int = 0) -> bool:
        """Whether `size` more bytes, and then `keep_bytes`, fit on the disk. If so, they count as used."""
        needed = size + keep_bytes + SPARE_DISK_BYTES
        if self._redis_folder:
            needed += self._link.used_bytes  # Its file can only shrink by being written again.
            # This disk is local, so it is quick to ask each time, and something else may be filling it.
            self._disk_bytes = min(self._disk_bytes, shutil.disk_usage(self._redis_folder).free)
        if time.monotonic() - self._measured_at > _MEASURE_EVERY_S:
            self._measured_at = time.monotonic()
            self._disk_bytes = self.free_disk_bytes()
        if self._disk_bytes < needed:
            return False
        self._disk_bytes -= size
        return True

    def measure_again(self) -> None:
        self._measured_at = -math.inf

    async def lack(self, session: str, entry_bytes: int, keep_bytes: int, in_redis: bool) -> NoRoom | None:
        """The refusal for a write that would leave less than `keep_bytes` free, in Redis or outside it."""
        keep_memory = _SPARE_MEMORY_BYTES + (keep_bytes if in_redis else 0)
        if not await self._link.has_room(keys.session(session), entry_bytes, keep_memory):
            return NoRoom(
                f"Redis is too near its maxmemory to keep {keep_memory} bytes free for the session's next "
                "snapshot; delete sessions, or give it more memory"
            )
        return None if self.claim_disk(entry_bytes, keep_bytes) else disk_is_full()

    def free_disk_bytes(self) -> float:
        """On the fuller of the disks that this process can see. It is infinite if there is none."""
        found = [math.inf]
        if self._redis_folder:
            found.append(shutil.disk_usage(self._redis_folder).free)
        in_store = self._store.free_bytes() if self._store else None
        return min(found) if in_store is None else min(*found, in_store)


def disk_is_full() -> NoRoom:
    return NoRoom(
        "the server's disk is too full to take this write and the session's next snapshot; delete sessions "
        "or kept versions, or free room on it"
    )
