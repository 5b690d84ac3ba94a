"""A request's body, or a snapshot, from its first byte until a commit adopts it."""

import asyncio

import xxhash

from gradwire.codec import Fields, Views
from gradwire.dtypes import Tensor
from gradwire_workers.redis import keys
from gradwire_workers.redis.script import Call
from gradwire_workers.store.blobs.base import IN_REDIS, Blob, Upload
from gradwire_workers.store.blobs.stores import Blobs

INLINE_BYTES = 32 << 10  # A body up to this size rides in the commit itself.
_HASHED_AT_ONCE_BYTES = 4 << 20


class Payload:
    """A body in memory, which is hashed and uploaded while it is still being filled.

    `store` overrides the choice by size. `stored_as` is for a body that another process has uploaded.
    """

    def __init__(
        self,
        blobs: Blobs,
        session: str,
        data: Tensor,
        *,
        urgent: bool = True,
        store: str | None = None,
        stored_as: Blob | None = None,
    ) -> None:
        self.data = data
        self.decoded: tuple[Fields, Views] | None = None  # Its first reader may leave this here.
        self.store = stored_as.store if stored_as else store or blobs.store_for(data.size)
        self.is_adopted = False
        self.uploads = 1
        self.offers = 0  # The attempts to commit it that are not known to have left it alone.
        self._blobs = blobs
        self._session = session
        self._hash = xxhash.xxh3_64()
        self._filled = data.size if stored_as else 0
        self._blob = stored_as
        self._upload: Upload | None = None
        self._is_stored = False
        if stored_as is None and (data.size > INLINE_BYTES or self.store != IN_REDIS):
            self._upload = blobs.upload(self.store, session, data, urgent)

    def advance(self, filled: int) -> None:
        """Takes note that the first `filled` bytes are final."""
        if self._upload:
            self._upload.advance(filled)
        self._hash.update(self.data.data[self._filled : filled])
        self._filled = filled

    async def complete(self) -> None:
        """Takes note that all the bytes are final. A large body is hashed on a thread, as it is uploaded."""
        rest = self.data.data[self._filled :]
        if len(rest) > _HASHED_AT_ONCE_BYTES and self._upload:
            self._filled = self.data.size
            self._upload.advance(self._filled)
            await asyncio.to_thread(self._hash.update, rest)
        elif len(rest):
            self.advance(self.data.size)

    @property
    def blob(self) -> Blob:
        """How the log names it, once it is complete."""
        if self._blob is None:
            checksum = self._hash.intdigest()
            if self._upload:
                self._blob = Blob(self._upload.id, self.data.size, checksum, store=self.store)
            else:
                self._blob = Blob("", self.data.size, checksum, self.data.tobytes())
        return self._blob

    async def finish(self) -> list[Call]:
        """Waits for the upload, before an attempt to commit. Returns calls that must go with the commit."""
        calls = await self._upload.finish() if self._upload and not self._is_stored else []
        self.offers += 1
        return calls

    async def stage(self) -> Blob:
        """Stores it all, so that another process can read it and commit it."""
        await self.complete()
        if calls := await self.finish():
            await self._blobs.link.transfer(keys.session(self._session), *calls)
        self._is_stored = True
        return self.blob

    async def upload_again(self) -> None:
        """Starts over under a new id, since the store has lost or given up the first upload."""
        if self._upload is None:
            return
        await self.discard()
        self.uploads += 1
        self.offers = 0
        self._blob = None
        self._is_stored = False
        self._upload = self._blobs.upload(self.store, self._session, self.data, urgent=True)
        self._upload.advance(self.data.size)

    def release(self) -> None:
        """Discards it in the background, unless it was adopted."""
        if self._upload and not self.is_adopted:
            self._blobs.tasks.start(self.discard())

    async def discard(self) -> None:
        """Frees whatever was uploaded and not adopted."""
        if self._upload and not self.is_adopted:
            await self._blobs.discard(self._upload, in_doubt=self.offers > 0)
