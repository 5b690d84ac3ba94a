"""A large reply's way from a worker to the service: published in pieces, so that Redis stores none of it.

Redis drops a subscriber that falls 32 MiB behind, so the receiver says how far the sender may go.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

import xxhash

from gradwire import buffers
from gradwire.dtypes import Tensor
from gradwire.errors import NoRoom, Unavailable
from gradwire_workers.dispatch import mailbox
from gradwire_workers.redis import keys
from gradwire_workers.redis.link import Link
from gradwire_workers.store.blobs.redis import CHUNK_BYTES

_WINDOW_BYTES = 16 * CHUNK_BYTES
_SILENCE_S = 15.0


class ReplyLost(Unavailable):
    """The command was carried out, and must be repeated for its reply."""


class LargeReply:
    """The sender's side."""

    def __init__(self, body: Tensor) -> None:
        self._body = body
        self._allowed = 0
        self._channel = ""
        self._unwanted = False
        self._pulled = asyncio.Event()

    def pull(self, mail: mailbox.Pull) -> None:
        self._allowed = max(self._allowed, mail.end)
        self._channel = mail.channel
        self._unwanted = not mail.channel
        self._pulled.set()

    async def send(self, link: Link, receiver: str, answer: mailbox.Answer) -> None:
        """Announces the body with `answer`, then publishes it and its checksum, unless nobody asks for it."""
        prefix = keys.process(receiver)
        checksum = xxhash.xxh3_64()
        for start in range(0, self._body.size, CHUNK_BYTES):
            give_up = time.monotonic() + _SILENCE_S
            while self._unwanted or start >= self._allowed:
                if self._unwanted or time.monotonic() > give_up:
                    return
                self._pulled.clear()
                if not start:
                    await mailbox.send(link, receiver, answer)
                with suppress(TimeoutError):
                    async with asyncio.timeout(mailbox.RESEND_S):
                        await self._pulled.wait()
            piece = self._body.data[start : start + CHUNK_BYTES]
            checksum.update(piece)
            pieces = [piece] if start + len(piece) < self._body.size else [piece, checksum.digest()]
            await link.transfer(prefix, *((b"SPUBLISH", self._channel, piece) for piece in pieces))


async def receive(
    link: Link, receiver: str, sender: str, answer: mailbox.Answer, alive: Callable[[], bool]
) -> Tensor:
    """The body that `answer` announced."""
    try:
        return await _collect(link, receiver, sender, answer, alive)
    except (Unavailable, NoRoom, MemoryError) as error:
        await mailbox.send(link, sender, mailbox.Pull(answer.attempt, "", 0))
        if isinstance(error, Unavailable):
            raise ReplyLost(error.detail) from None
        raise NoRoom(str(error) or "the server has no memory for this reply") from None


async def _collect(
    link: Link, receiver: str, sender: str, answer: mailbox.Answer, alive: Callable[[], bool]
) -> Tensor:
    body = buffers.allocate(answer.large_body_bytes)
    checksum = xxhash.xxh3_64()
    prefix = keys.process(receiver)
    filled = 0
    allowed = 0

    async def pull() -> None:
        await mailbox.send(link, sender, mailbox.Pull(answer.attempt, subscription.channel, allowed))

    async def next_piece() -> bytes:
        give_up = time.monotonic() + _SILENCE_S
        while True:
            piece = await subscription.receive(mailbox.RESEND_S)
            if piece is not None:
                return piece
            if time.monotonic() > give_up or not alive():
                raise Unavailable("the worker fell silent during its reply")
            await pull()

    async with link.subscription(prefix) as subscription:
        while filled < body.size:
            if allowed < body.size and allowed - filled <= _WINDOW_BYTES // 2:
                allowed = filled + _WINDOW_BYTES
                await pull()
            piece = await next_piece()
            if len(piece) != min(CHUNK_BYTES, body.size - filled):
                break
            body.data[filled : filled + len(piece)] = piece
            checksum.update(piece)
            filled += len(piece)
        if filled < body.size or await next_piece() != checksum.digest():
            raise Unavailable("part of the reply was lost or repeated")
    return body
