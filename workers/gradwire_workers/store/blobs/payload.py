"""A request's body, or a snapshot, from its first byte until a commit adopts it."""

import asyncio

import numpy as np
import xxhash

from gradwire.dtypes import Tensor
from gradwire_workers.redis import keys
from gradwire_workers.redis.link import Link
from gradwire_workers.redis.script import Call
from gradwire_workers.store.blobs.base import Blob, BlobStore, Unreadable, Upload

INLINE_BYTES = 32 << 10  # A body up to this size rides in the commit itself.
_HASHED_AT_ONCE_BYTES = 4 << 20


class Payload:
    """A body in memory, which is hashed and uploaded while it is still being filled."""

    def __init__(self, store: BlobStore, session: str, data: Tensor, stored_as: Blob | None = None) -> None:
        """`stored_as` is for a body that another process has uploaded."""
        self.data = data
        self.is_adopted = False
        self.uploads = 1
        self._store = store
        self._session = session
        self._hash = xxhash.xxh3_64()
        self._filled = data.size if stored_as else 0
        self._blob = stored_as
        self._upload: Upload | None = None
        self._is_stored = False
        if stored_as is None and data.size > INLINE_BYTES:
            self._upload = store.upload(session, data)

    def advance(self, filled: int) -> None:
        """Takes note that the first `filled` bytes are final."""
        if self._upload:
            self._upload.advance(filled)
        self._hash.update(self.data.data[self._filled : filled])
        self._filled = filled

    async def complete(self) -> None:
        """Takes note that all the bytes are final, pausing so that a large body does not stall the loop."""
        while self._filled < self.data.size:
            self.advance(min(self._filled + _HASHED_AT_ONCE_BYTES, self.data.size))
            if self._filled < self.data.size:
                await asyncio.sleep(0)

    @property
    def blob(self) -> Blob:
        """How the log names it, once it is complete."""
        if self._blob is None:
            checksum = self._hash.intdigest()
            if self._upload:
                self._blob = Blob(self._upload.id, self.data.size, checksum)
            else:
                self._blob = Blob("", self.data.size, checksum, self.data.tobytes())
        return self._blob

    async def finish(self) -> list[Call]:
        """Waits for the upload, and returns the calls that must go with the commit."""
        return await self._upload.finish() if self._upload and not self._is_stored else []

    async def stage(self, link: Link) -> Blob:
        """Stores it all, so that another process can read it."""
        await self.complete()
        if calls := await self.finish():
            await link.transfer(keys.session(self._session), *calls)
        self._is_stored = True
        return self.blob

    async def upload_again(self) -> None:
        """Starts over under a new id, since the store has lost or given up the first upload."""
        await self.discard()
        self.uploads += 1
        self._blob = None
        self._is_stored = False
        self._upload = self._store.upload(self._session, self.data)
        self._upload.advance(self.data.size)

    @property
    def needs_discard(self) -> bool:
        return self._upload is not None and not self.is_adopted

    async def discard(self) -> None:
        """Frees whatever was uploaded and not adopted."""
        if self._upload and not self.is_adopted:
            await self._upload.discard()


async def load(store: BlobStore, session: str, blob: Blob) -> Tensor:
    """A blob's bytes, once they are known to be the ones that were stored."""
    data = await store.load(session, blob) if blob.inline is None else np.frombuffer(blob.inline, np.uint8)
    checksum = xxhash.xxh3_64()
    for start in range(0, data.size, _HASHED_AT_ONCE_BYTES):
        if start:
            await asyncio.sleep(0)
        checksum.update(data.data[start : start + _HASHED_AT_ONCE_BYTES])
    if checksum.intdigest() != blob.checksum:
        raise Unreadable(f"blob {blob.id or 'in the log'} fails its checksum")
    return data
