"""What a blob is, and what a store of blobs must provide."""

from abc import ABC, abstractmethod
from typing import ClassVar

import msgspec

from gradwire.dtypes import Tensor
from gradwire_workers.redis.script import Call


class Blob(msgspec.Struct, array_like=True, frozen=True):
    """A body, as the log names it. It is stored by position, so a new field goes last and has a default."""

    id: str
    size: int
    checksum: int
    inline: bytes | None = None  # A small body is in the log itself, and has no id.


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
        """Waits until the blob is stored, but for the calls that it returns to be sent with the commit."""

    @abstractmethod
    async def discard(self) -> None:
        """Frees what was stored, unless a commit has adopted it, or still may."""


class BlobStore(ABC):
    name: ClassVar[str]

    @abstractmethod
    def upload(self, session: str, data: Tensor) -> Upload:
        """Starts a new blob, whose bytes will be in `data`."""

    @abstractmethod
    async def load(self, session: str, blob: Blob) -> Tensor:
        """The blob's bytes. It raises `Unreadable` if any are missing; the caller checks the checksum."""
