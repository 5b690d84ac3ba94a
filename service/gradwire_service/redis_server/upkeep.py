"""Looks after the built-in Redis: its allocator, its page cache, its file's rewrites and its disk."""

import asyncio
import math
import os
import shutil
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

from redis.asyncio import Redis
from redis.exceptions import RedisError

# A snapshot frees the whole log at once. By default jemalloc would hand all that to the system, and take it
# back a page fault at a time. `purge` returns what stays unused. Redis's own jemalloc reads the second name.
ENVIRONMENT = dict.fromkeys(
    ("MALLOC_CONF", "JE_MALLOC_CONF"), "dirty_decay_ms:-1,lg_extent_max_active_fit:30"
)

_UNUSED_S = 30
_SPARE_BYTES = 32 << 20
_UNCACHE_BYTES = 8 << 20
_BALLAST_BYTES = 1 << 20

_FILE_TO_DATA = 12
_LEAST_REWRITE_BYTES = {True: 1 << 30, False: 128 << 20}  # By whether Redis holds the blobs.
AFTER_DELETION_S = 15  # The least time between two rewrites, for each reason to make one.
AFTER_SNAPSHOT_S = 120
IDLE_S = 10


class Memory:
    def __init__(self, redis: Redis) -> None:
        self._redis = redis
        self._used: deque[int] = deque(maxlen=_UNUSED_S)

    async def purge(self) -> None:
        """Call it once a second. It returns memory that has lain unused to the system."""
        with suppress(RedisError):
            memory = await self._redis.info("memory")
            self._used.append(memory["used_memory"])
            wanted = 1.25 * max(self._used) + _SPARE_BYTES
            if len(self._used) == _UNUSED_S and memory["used_memory_rss"] > wanted:
                self._used.clear()
                await self._redis.memory_purge()


class Files:
    """The append-only files. They hold all that was ever written, until Redis writes them again."""

    def __init__(self, redis: Redis, folder: Path, holds_blobs: bool) -> None:
        self._redis = redis
        self._folder = folder
        self._least_rewrite_bytes = _LEAST_REWRITE_BYTES[holds_blobs]
        self._uncached: dict[Path, int] = {}
        self._size = 0
        self._grew_at = time.monotonic()
        self._looked_at = -math.inf
        self._rewritten_at = time.monotonic()
        # How many deletions and snapshots Redis had counted at the last rewrite. A new run assumes some.
        self._counted = {"unlink": -1, "ltrim": -1}

    async def look(self) -> None:
        """Call it ten times a second."""
        keep_ballast(self._folder)
        with suppress(OSError, RedisError):  # A rewrite removes files at any time.
            sizes = {path: path.stat().st_size for path in (self._folder / "appendonlydir").iterdir()}
            if sum(sizes.values()) != self._size:
                self._size = sum(sizes.values())
                self._grew_at = time.monotonic()
            self._uncached = {path: self._uncached.get(path, size) for path, size in sizes.items()}
            grown = [path for path, size in sizes.items() if size > self._uncached[path] + _UNCACHE_BYTES]
            for path in grown:
                self._uncached[path] = sizes[path]
                await asyncio.to_thread(_uncache, path)
            if grown or time.monotonic() - self._looked_at > 1:
                self._looked_at = time.monotonic()
                await self._rewrite_if_due()

    async def _rewrite_if_due(self) -> None:
        info = await self._redis.info("memory", "persistence", "commandstats")
        data_bytes = info["used_memory_dataset"]
        free_bytes = shutil.disk_usage(self._folder).free
        if info["loading"] or info["aof_rewrite_in_progress"] or free_bytes < data_bytes + 4 * _BALLAST_BYTES:
            return
        if info["aof_last_bgrewrite_status"] != "ok":
            self._counted = dict.fromkeys(self._counted, -1)
        counted = {name: info.get(f"cmdstat_{name}", {}).get("calls", 0) for name in self._counted}
        since_s = time.monotonic() - self._rewritten_at
        waste_bytes = self._size - data_bytes
        grown_bytes = info["aof_current_size"] - info["aof_base_size"]
        is_idle = time.monotonic() - self._grew_at > IDLE_S
        reasons = (
            # The limit follows the data, so a rewrite falls just after a snapshot, with least to copy.
            self._size > max(self._least_rewrite_bytes, _FILE_TO_DATA * data_bytes),
            # Deleted sessions, and the contributions that a snapshot has replaced, must not stay on disk.
            counted["unlink"] != self._counted["unlink"] and since_s > AFTER_DELETION_S,
            counted["ltrim"] != self._counted["ltrim"] and since_s > AFTER_SNAPSHOT_S,
            is_idle and waste_bytes > data_bytes / 10,
            waste_bytes > free_bytes / 2,
        )
        if grown_bytes > 0 and any(reasons):
            await self._redis.bgrewriteaof()
            self._counted = counted
            self._rewritten_at = time.monotonic()


def keep_ballast(folder: Path) -> None:
    """Keeps a file to give up when something else fills the disk. Redis needs room even to log a deletion."""
    ballast = folder / "ballast"
    free_bytes = shutil.disk_usage(folder).free
    if free_bytes < _BALLAST_BYTES:
        ballast.unlink(missing_ok=True)
    elif free_bytes > 8 * _BALLAST_BYTES and not ballast.exists():
        ballast.write_bytes(os.urandom(_BALLAST_BYTES))  # Zeros would take no room on a compressed disk.


def _uncache(path: Path) -> None:
    """Writing into recycled pages is a third faster than growing the page cache."""
    if hasattr(os, "posix_fadvise"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
