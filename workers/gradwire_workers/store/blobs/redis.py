"""Blobs in Redis, as chunks that expire unless a commit adopts them."""

import asyncio
import secrets
import time
from collections import deque
from typing import Any

from gradwire import buffers
from gradwire.dtypes import Tensor
from gradwire_workers.redis import keys
from gradwire_workers.redis.link import Link
from gradwire_workers.redis.script import Call, Script
from gradwire_workers.store.blobs.base import Blob, Unreadable, Upload

# Part of the stored format. With Redis's own header, a chunk just fills one of jemalloc's size classes.
CHUNK_BYTES = (1 << 20) - 64
STAGED_TTL_S = 300
_CHUNKS_A_TRIP = 2
_TRIPS_AT_ONCE = 2  # The next trip is then in the socket while Redis syncs.
_CHUNKS_A_LOAD = 4

# It spares chunks that no longer expire: a commit may have adopted them even though its reply never came.
_DISCARD = Script(
    """
    for i = 0, ARGV[2] - 1 do
      local key = CHUNK .. ARGV[1] .. ':' .. i
      if redis.call('TTL', key) >= 0 then redis.call('DEL', key) end
    end""",
    when_full=True,
)


def chunk_count(size: int) -> int:
    return -(-size // CHUNK_BYTES)


async def load(link: Link, session: str, blob: Blob) -> Tensor:
    prefix = keys.session(session)
    data = buffers.allocate(blob.size)
    count = chunk_count(blob.size)
    for first in range(0, count, _CHUNKS_A_LOAD):
        indices = range(first, min(first + _CHUNKS_A_LOAD, count))
        chunks = await link.transfer(prefix, *((b"GET", keys.chunk(prefix, blob.id, i)) for i in indices))
        for index, chunk in zip(indices, chunks, strict=True):
            place = data.data[index * CHUNK_BYTES : (index + 1) * CHUNK_BYTES]
            if chunk is None or len(chunk) != len(place):
                raise Unreadable(f"chunk {index} of blob {blob.id} is missing or cut short")
            place[:] = chunk
    return data


class ChunkUpload(Upload):
    """It holds the last chunk back, so that this one shares the commit's fsync."""

    def __init__(self, link: Link, session: str, data: Tensor) -> None:
        self.id = secrets.token_hex(8)
        self._link = link
        self._prefix = keys.session(session)
        self._data = data
        self._filled = 0
        self._sent = 0
        self._sending: asyncio.Task[None] | None = None
        self._renewed_at = time.monotonic()
        self._touched_redis = False

    def advance(self, filled: int) -> None:
        self._filled = filled
        if self._sending is None and filled - self._sent > CHUNK_BYTES:
            self._sending = asyncio.create_task(self._send_whole_chunks())

    async def finish(self) -> list[Call]:
        if self._sending:
            await asyncio.shield(self._sending)
        return self._calls_up_to(self._data.size)

    async def stop(self) -> None:
        self._filled = 0  # No further trip starts.
        if self._sending:
            await asyncio.gather(self._sending, return_exceptions=True)

    async def discard(self) -> None:
        """Frees the chunks, unless a commit has adopted them."""
        if self._touched_redis:
            await self._link.send(self._prefix, _DISCARD(self._prefix, self.id, chunk_count(self._data.size)))

    def _calls_up_to(self, end: int) -> list[Call]:
        calls: list[Call] = []
        for start in range(self._sent, end, CHUNK_BYTES):
            key = keys.chunk(self._prefix, self.id, start // CHUNK_BYTES)
            chunk = self._data.data[start : start + CHUNK_BYTES]
            # NX, so that a repeat cannot put a time to live back on an adopted chunk.
            calls.append((b"SET", key, chunk, b"NX", b"EX", STAGED_TTL_S))
            self._touched_redis = True
        return calls

    async def _send_whole_chunks(self) -> None:
        trips: deque[asyncio.Task[Any]] = deque()
        try:
            while True:
                calls = self._next_trip() if len(trips) < _TRIPS_AT_ONCE else []
                if calls:
                    trips.append(asyncio.create_task(self._link.transfer(self._prefix, *calls)))
                elif trips:
                    await trips.popleft()
                else:
                    break
        finally:
            await asyncio.gather(*trips, return_exceptions=True)
        self._sending = None  # After a failure the task stays, so that `finish` raises its error.

    def _next_trip(self) -> list[Call]:
        ready = (self._filled - self._sent - 1) // CHUNK_BYTES
        if ready <= 0:
            return []
        end = self._sent + min(ready, _CHUNKS_A_TRIP) * CHUNK_BYTES
        calls = self._calls_up_to(end)
        if time.monotonic() - self._renewed_at > STAGED_TTL_S / 4:  # A slow upload must outlive its chunks.
            self._renewed_at = time.monotonic()
            earlier = (keys.chunk(self._prefix, self.id, i) for i in range(self._sent // CHUNK_BYTES))
            calls += [(b"EXPIRE", key, STAGED_TTL_S, b"XX") for key in earlier]
        self._sent = end
        return [(b"MULTI",), *calls, (b"EXEC",)]  # As one transaction they cost Redis one fsync.
