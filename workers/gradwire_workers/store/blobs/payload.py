"""Bodies in Redis: small ones inline, and large ones as chunks that expire unless a commit adopts them."""

import asyncio
import secrets
import time
from collections import deque
from typing import Any

import msgspec
import numpy as np
import xxhash

from gradwire import buffers
from gradwire.dtypes import Tensor
from gradwire_workers.redis import keys
from gradwire_workers.redis.link import Link
from gradwire_workers.redis.script import Call, Script

# Part of the stored format. With Redis's own header a chunk just fills one of jemalloc's size classes.
CHUNK_BYTES = (1 << 20) - 64
INLINE_BYTES = 32 << 10
STAGED_TTL_S = 300
_CHUNKS_A_TRIP = 2
_TRIPS_AT_ONCE = 2  # so that the next one is in the socket while Redis syncs
_CHUNKS_A_LOAD = 4

# Only chunks that still expire: a commit may have adopted them even though its reply never came.
_DISCARD = Script(
    """
    for i = 0, ARGV[2] - 1 do
      local key = CHUNK .. ARGV[1] .. ':' .. i
      if redis.call('TTL', key) >= 0 then redis.call('DEL', key) end
    end""",
    when_full=True,
)


class Blob(msgspec.Struct, array_like=True, frozen=True):
    id: str
    size: int
    checksum: int
    inline: bytes | None = None

    @property
    def chunks(self) -> int:
        return 0 if self.inline is not None else -(-self.size // CHUNK_BYTES)


class Unreadable(Exception):
    """A chunk is missing, or the checksum is wrong."""


class Payload:
    """A body in memory, which is staged in Redis while it is still being filled."""

    def __init__(self, link: Link, session: str, data: Tensor) -> None:
        self.data = data
        self._link = link
        self._prefix = keys.session(session)
        self._id = secrets.token_hex(8) if data.size > INLINE_BYTES else ""
        self._hash = xxhash.xxh3_64()
        self._filled = 0
        self._staged = 0
        self._staging: asyncio.Task[None] | None = None
        self._renewed_at = time.monotonic()
        self._blob: Blob | None = None
        self._touched_redis = False
        self.is_adopted = False
        self.uploads = 1

    @classmethod
    async def fetch(cls, link: Link, session: str, blob: Blob) -> "Payload":
        """The payload that another process staged."""
        payload = cls(link, session, await load(link, session, blob))
        payload._id = blob.id
        payload._blob = blob
        payload._filled = blob.size
        payload._staged = blob.size
        return payload

    def advance(self, filled: int) -> None:
        """Takes note that the first `filled` bytes are final."""
        self._hash.update(self.data.data[self._filled : filled])
        self._filled = filled
        if self._staging is None and filled - self._staged > CHUNK_BYTES:
            self._staging = asyncio.create_task(self._stage_whole_chunks())

    async def complete(self) -> None:
        """Takes note that all the bytes are final, pausing so that a large body does not stall the loop."""
        while self._filled < self.data.size:
            self.advance(min(self._filled + 4 * CHUNK_BYTES, self.data.size))
            if self._filled < self.data.size:
                await asyncio.sleep(0)

    @property
    def blob(self) -> Blob:
        if self._blob is None:
            inline = None if self._id else self.data.tobytes()
            self._blob = Blob(self._id, self.data.size, self._hash.intdigest(), inline)
        return self._blob

    async def remainder(self) -> list[Call]:
        """Waits for the staging, and returns the call for the last chunk, which can share an fsync."""
        if self._staging:
            await asyncio.shield(self._staging)
        return self._calls(self.data.size) if self._id else []

    async def stage(self) -> Blob:
        await self.complete()
        if calls := await self.remainder():
            await self._link.transfer(self._prefix, *calls)
            self._staged = self.data.size
        return self.blob

    def stage_again(self) -> None:
        """Makes the next `stage` or commit send every chunk, since Redis has lost some."""
        self._staged = 0
        self.uploads = self.uploads + 1
        self._staging = asyncio.create_task(self._stage_whole_chunks())

    def adopted(self) -> None:
        """Takes note that a commit made the chunks permanent."""
        self._touched_redis = False
        self.is_adopted = True

    async def discard(self) -> None:
        """Frees whatever was staged and not adopted."""
        self._filled = 0
        if self._staging:
            await asyncio.gather(self._staging, return_exceptions=True)
        if self._touched_redis:
            chunks = Blob(self._id, self.data.size, 0).chunks
            await self._link.send(self._prefix, _DISCARD(self._prefix, self._id, chunks))

    @property
    def needs_discard(self) -> bool:
        return self._touched_redis or self._staging is not None

    def _calls(self, end: int) -> list[Call]:
        calls: list[Call] = []
        for start in range(self._staged, end, CHUNK_BYTES):
            key = keys.chunk(self._prefix, self._id, start // CHUNK_BYTES)
            # NX, so that a repeat cannot put a time to live back on an adopted chunk.
            calls.append(
                (b"SET", key, self.data.data[start : start + CHUNK_BYTES], b"NX", b"EX", STAGED_TTL_S)
            )
            self._touched_redis = True
        return calls

    async def _stage_whole_chunks(self) -> None:
        trips: deque[asyncio.Task[Any]] = deque()
        try:
            while True:
                while len(trips) < _TRIPS_AT_ONCE and (calls := self._next_trip()):
                    trips.append(asyncio.create_task(self._link.transfer(self._prefix, *calls)))
                if not trips:
                    break
                await trips.popleft()
        finally:
            await asyncio.gather(*trips, return_exceptions=True)
        self._staging = None  # after a failure it stays, for `remainder` to raise

    def _next_trip(self) -> list[Call]:
        ready = (self._filled - self._staged - 1) // CHUNK_BYTES
        if ready <= 0:
            return []
        end = self._staged + min(ready, _CHUNKS_A_TRIP) * CHUNK_BYTES
        calls = self._calls(end)
        if time.monotonic() - self._renewed_at > STAGED_TTL_S / 4:
            self._renewed_at = time.monotonic()
            earlier = (keys.chunk(self._prefix, self._id, i) for i in range(self._staged // CHUNK_BYTES))
            calls += [(b"EXPIRE", key, STAGED_TTL_S, b"XX") for key in earlier]
        self._staged = end
        return [(b"MULTI",), *calls, (b"EXEC",)]  # as one transaction they cost Redis one fsync, not one each


async def load(link: Link, session: str, blob: Blob) -> Tensor:
    prefix = keys.session(session)
    checksum = xxhash.xxh3_64(blob.inline or b"")
    data = buffers.allocate(blob.size) if blob.inline is None else np.frombuffer(blob.inline, np.uint8)
    for first in range(0, blob.chunks, _CHUNKS_A_LOAD):
        indices = range(first, min(first + _CHUNKS_A_LOAD, blob.chunks))
        chunks = await link.transfer(prefix, *((b"GET", keys.chunk(prefix, blob.id, i)) for i in indices))
        for index, chunk in zip(indices, chunks, strict=True):
            place = data.data[index * CHUNK_BYTES : (index + 1) * CHUNK_BYTES]
            if chunk is None or len(chunk) != len(place):
                raise Unreadable(f"chunk {index} of blob {blob.id} is missing or cut short")
            place[:] = chunk
            checksum.update(chunk)
    if checksum.intdigest() != blob.checksum:
        raise Unreadable(f"blob {blob.id or 'in the log'} fails its checksum")
    return data
