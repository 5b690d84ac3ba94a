"""What a blob is, and what a store of blobs must provide."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import msgspec

from gradwire.dtypes import Tensor
from gradwire_workers.redis.script import Call

IN_REDIS = "redis"


class Blob(msgspec.Struct, array_like=True, frozen=True):
    """A body, as the log names it. It is stored by position, so a new field goes last and has a default."""

    id: str
    size: int
    checksum: int
    inline: bytes | None = None  # A small body is in the log itself, and has no id.
    store: str = IN_REDIS


class Unreadable(Exception):
    """Stored data is missing, or fails its checksum."""


class Upload(ABC):
    """One body on its way to a store, which may begin while the body is still arriving."""

    id: str

    @abstractmethod
    def advance(self, filled: int) -> None:
        """Takes note that the first `filled` bytes are final."""

    @abstractmethod
    async def finish(self) -> list[Call]:
        """Waits until the blob is durable, but for any calls that it returns to be sent with the commit."""

    @abstractmethod
    async def stop(self) -> None:
        """Returns once it writes no more. It does not raise."""


class BlobStore(ABC):
    """A store outside Redis. `--blobs NAME://...` chooses the one with that `name`.

    It only keeps bytes under ids. `Blobs` decides what is in use. An id is never written twice. A method
    raises `Unavailable` while the store cannot be reached, and `NoRoom` if it is full.
    """

    name: ClassVar[str]
    least_bytes: ClassVar[int]  # A smaller body is quicker to keep in Redis.
    small_commit_at = -math.inf  # When a session that does not use this store last committed.

    def __init__(self, address: str) -> None:
        self.address = address

    @abstractmethod
    def upload(self, blob_id: str, data: Tensor, urgent: bool) -> Upload:
        """Starts a blob, whose bytes will be in `data`. It is `urgent` if a request waits for it."""

    @abstractmethod
    async def load(self, blob: Blob) -> Tensor:
        """The blob's bytes. It raises `Unreadable` if any are missing; the caller checks the checksum."""

    @abstractmethod
    async def remove(self, blob_ids: Sequence[str]) -> None:
        """Removes these blobs, whole or not. One that is gone already is no error."""

    @abstractmethod
    async def listing(self) -> dict[str, float]:
        """The id of every blob, whole or not, with the time when it was last written to."""

    @abstractmethod
    async def read_note(self, name: str) -> bytes | None:
        """A small record beside the blobs, or None if there is none."""

    @abstractmethod
    async def write_note(self, name: str, text: bytes, *, replace: bool) -> None:
        """Writes a note atomically and durably. Unless `replace`, one that exists stays."""

    async def recycle(self, blob_ids: Sequence[str]) -> None:
        """Like `remove`, for blobs that nothing is writing to. Their space may be kept for new blobs."""
        await self.remove(blob_ids)

    async def drop_spares(self, everything: bool) -> None:  # noqa: B027
        """Frees what `recycle` has kept: all of it, or what has gone unused."""

    def free_bytes(self) -> int | None:
        """The room that is left, if it has a limit."""
        return None
