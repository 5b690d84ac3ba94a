"""Keeps the built-in Redis quick under large steps: its allocator, its page cache and its file's rewrites."""

import asyncio
import os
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

_LEAST_REWRITE_BYTES = 1 << 30
_FILE_TO_DATA = 12
_UNCACHE_BYTES = 8 << 20
_UNUSED_S = 30
_SPARE_BYTES = 32 << 20


class Upkeep:
    def __init__(self, url: str) -> None:
        self._redis = Redis.from_url(url, protocol=2)
        self._used: deque[int] = deque(maxlen=_UNUSED_S)
        self._sizes: dict[Path, int] = {}

    async def close(self) -> None:
        await self._redis.aclose()

    async def purge(self) -> None:
        """Call it once a second. It returns memory that has lain unused to the system."""
        with suppress(RedisError):
            memory = await self._redis.info("memory")
            self._used.append(memory["used_memory"])
            wanted = 1.25 * max(self._used) + _SPARE_BYTES
            if len(self._used) == _UNUSED_S and memory["used_memory_rss"] > wanted:
                self._used.clear()
                await self._redis.memory_purge()

    async def follow(self, files: Path) -> None:
        """Looks after the append-only files in this folder that have grown."""
        with suppress(OSError, RedisError):  # a rewrite removes files at any time
            self._sizes = {path: self._sizes.get(path) or path.stat().st_size for path in files.glob("*.aof")}
            for path, seen in self._sizes.items():
                size = path.stat().st_size
                if size > seen + _UNCACHE_BYTES:
                    self._sizes[path] = size
                    await asyncio.to_thread(_uncache, path)
                    await _time_rewrite(self._redis)


def _uncache(path: Path) -> None:
    """Writing into recycled pages is a third faster than growing the page cache."""
    if hasattr(os, "posix_fadvise"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


async def _time_rewrite(redis: Redis) -> None:
    """Ties the file's limit to the data, so a rewrite falls just after a snapshot, with least to copy."""
    limit = max(_LEAST_REWRITE_BYTES, _FILE_TO_DATA * (await redis.info("memory"))["used_memory"])
    await redis.config_set("auto-aof-rewrite-min-size", limit, "auto-aof-rewrite-percentage", 100)
