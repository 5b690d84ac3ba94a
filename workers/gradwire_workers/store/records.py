"""The values that a session keeps in Redis, and their encoding."""

import secrets
import time
from typing import Any, Literal

import msgspec
import xxhash

from gradwire_workers.session.entry import Entry
from gradwire_workers.store.blobs.base import Blob, Unreadable

HEAD_LENGTH = 16

encode = msgspec.msgpack.Encoder().encode


def new_head() -> str:
    """A name for a session's state after one write.

    It is random, because after a failover a count could name two different states.
    """
    return secrets.token_hex(HEAD_LENGTH // 2)


class Receipt(msgspec.Struct, array_like=True, gc=False):
    """What is remembered of a write, to answer its repeats."""

    sequence: int
    digest: int
    time: float
    status: int
    outcome: dict[str, Any]
    if_exists: str | None = None  # Format 1 did not record it.
    made: int | None = None  # The version that it made, which a rewind may undo.
    joined: int | None = None  # The version that the round which it joined or closed is to make.


class Record(msgspec.Struct, array_like=True):
    """A log entry or a snapshot, with the body that its effects read."""

    entry: Entry
    blob: Blob | None

    def dump(self, head: str) -> bytes:
        packed = encode(self)
        return head.encode() + xxhash.xxh3_64_digest(packed) + packed

    @staticmethod
    def load(stored: bytes) -> Record:
        packed = memoryview(stored)[HEAD_LENGTH + 8 :]
        if xxhash.xxh3_64_digest(packed) != stored[HEAD_LENGTH : HEAD_LENGTH + 8]:
            raise Unreadable("a log record fails its checksum")
        return _decode_record(packed)


class Segment(msgspec.Struct, frozen=True):
    """Records that have left the log, and make the kept versions after the segment before, up to `last`."""

    last: int
    size: int
    # "single" is a snapshot of just one version. "federated" is a log that holds clients' own updates.
    kind: Literal["single", "log", "federated"]
    id: str = msgspec.field(default_factory=new_head)
    created: float = msgspec.field(default_factory=time.time)

    def member(self) -> str:
        """As PAST lists it. Scripts read the id from its start."""
        return f"{self.id} {msgspec.json.encode(self).decode()}"

    @staticmethod
    def of_member(member: bytes) -> Segment:
        return msgspec.json.decode(member.partition(b" ")[2], type=Segment)


_decode_record = msgspec.msgpack.Decoder(Record).decode
decode_receipt = msgspec.msgpack.Decoder(Receipt).decode
