"""A request and its reply, as every route carries them."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

import httpx
import msgspec

from gradwire import _lazy
from gradwire.dtypes import Tensor
from gradwire.errors import Error

type Progress = Callable[[int, int], None]
type Parts = Iterable[memoryview | bytes]

PIECE_BYTES = 1 << 20
SMALL_REPLY_BYTES = 1 << 14
_JOIN_BYTES = 1 << 16


@dataclass(slots=True)
class Request:
    """`parts` can be iterated again for each attempt. `timeout_s` bounds silence, not the transfer.

    With a `sink`, a successful reply's body is written there as it arrives, and `progress` is told.
    """

    method: str
    url: httpx.URL
    headers: list[tuple[str, str]]
    parts: Parts
    timeout_s: float
    sink: BinaryIO | None = None
    progress: Progress | None = None


@dataclass(slots=True)
class Received:
    status: int
    headers: dict[bytes, bytes]  # By lower-case name.
    body: memoryview | bytearray

    def header(self, name: bytes) -> str:
        return self.headers.get(name, b"").decode("latin-1")

    @property
    def media_type(self) -> str:
        return self.header(b"content-type").partition(";")[0].strip().lower()

    def array(self) -> Tensor:
        """The body as uint8, in the same memory."""
        return _lazy.numpy.frombuffer(self.body, "u1")

    def json(self) -> Any:
        try:
            return msgspec.json.decode(self.body)
        except msgspec.DecodeError:
            raise Error(f"the answer is not gradwire's: {self.excerpt()!r}") from None

    def excerpt(self) -> str:
        return bytes(self.body[:200]).decode(errors="replace")


def room_for_body(headers: dict[bytes, bytes], length: int) -> memoryview | bytearray:
    """A reusable buffer of `length` for a large body of tensors, and otherwise an empty one that grows."""
    if length <= SMALL_REPLY_BYTES or b"json" in headers.get(b"content-type", b""):
        return bytearray()
    return _lazy.buffers.allocate(length).data


def pieces(parts: Parts, head: bytes = b"") -> Iterator[Any]:
    """`head` and the parts, in pieces that are neither tiny nor huge."""
    small = bytearray(head)
    for part in parts:
        if len(part) < _JOIN_BYTES:
            small += part
            part = b""
        if small and (part or len(small) >= 4 * _JOIN_BYTES):
            yield small
            small = bytearray()
        for start in range(0, len(part), PIECE_BYTES):
            yield part[start : start + PIECE_BYTES]
    if small:
        yield small
