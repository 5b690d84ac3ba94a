"""Keeps the built-in Redis quick under large steps: its allocator, its page cache and its file's rewrites."""

import asyncio
import os
from collections import deque
from contextlib import suppress
from pathlib import Path

from redis.asyncio import Redis
from redis.exceptions import RedisError

# A snapshot frees the whole log at once. By default jemalloc would hand all that to the system, and take it
# back a page fault at a time. `_purge` returns what stays unused. Redis's own jemalloc reads the second name.
ENVIRONMENT = dict.fromkeys(
    ("MALLOC_CONF", "JE_MALLOC_CONF"), "dirty_decay_ms:-1,lg_extent_max_active_fit:30"
)

_LEAST_REWRITE_BYTES = 1 << 30
_FILE_TO_DATA = 12
_UNCACHE_BYTES = 8 << 20
_UNUSED_S = 30
_SPARE_BYTES = 32 << 20


async def run(url: str, files: Path | None) -> None:
    """`files` is the folder of the append-only files, if there are any."""
    async with Redis.from_url(url, protocol=2) as redis:
        await asyncio.gather(_purge(redis), *([_follow(redis, files)] if files else []))


async def _purge(redis: Redis) -> None:
    used: deque[int] = deque(maxlen=_UNUSED_S)
    while True:
        await asyncio.sleep(1)
        with suppress(RedisError):
            memory = await redis.info("memory")
            used.append(memory["used_memory"])
            if len(used) == _UNUSED_S and memory["used_memory_rss"] > 1.25 * max(used) + _SPARE_BYTES:
                used.clear()
                await redis.memory_purge()


async def _follow(redis: Redis, files: Path) -> None:
    sizes: dict[Path, int] = {}
    while True:
        await asyncio.sleep(0.1)
        with suppress(OSError, RedisError):  # a rewrite removes files at any time
            sizes = {path: sizes.get(path) or path.stat().st_size for path in files.glob("*.aof")}
            for path, seen in sizes.items():
                if (size := path.stat().st_size) > seen + _UNCACHE_BYTES:
                    sizes[path] = size
                    await asyncio.to_thread(_uncache, path)
                    await _time_rewrite(redis)


def _uncache(path: Path) -> None:
    """Writing into recycled pages is a third faster than growing the page cache."""
    if hasattr(os, "posix_fadvise"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


async def _time_rewrite(redis: Redis) -> None:
    """Ties the file's limit to the data, so a rewrite falls just after a snapshot, with least to copy."""
    limit = max(_LEAST_REWRITE_BYTES, _FILE_TO_DATA * (await redis.info("memory"))["used_memory"])
    await redis.config_set("auto-aof-rewrite-min-size", limit, "auto-aof-rewrite-percentage", 100)
