"""Each process's Redis Stream, which brings it commands and replies.

Mail is kept out of Redis's file and replicas, and may be lost: the sender repeats it until it is answered.
"""

import logging
from collections.abc import Callable
from typing import Any

import msgspec

from gradwire_workers.commands.messages import Command
from gradwire_workers.redis import keys
from gradwire_workers.redis.link import Link
from gradwire_workers.redis.script import Script
from gradwire_workers.store.blobs.base import Blob

_log = logging.getLogger("gradwire.mailbox")

MAIL_TTL_S = 60
RESEND_S = 0.5

_SEND = Script(
    f"""
    redis.set_repl(redis.REPL_NONE)
    redis.call('XADD', MAILBOX, '*', 'mail', ARGV[1])
    redis.call('EXPIRE', MAILBOX, {MAIL_TTL_S})""",
    when_full=True,
)
_REMOVE = Script(
    """
    redis.set_repl(redis.REPL_NONE)
    redis.call('XDEL', MAILBOX, unpack(ARGV))
    if redis.call('XLEN', MAILBOX) == 0 then redis.call('DEL', MAILBOX) end""",
    when_full=True,
)


class Order(msgspec.Struct, tag="order"):
    sender: str
    attempt: str
    ticket: str  # empty for a read
    command: Command
    blob: Blob | None


class Answer(msgspec.Struct, tag="answer"):
    """From status 400 up, `fields` is a problem. `committed` says that the order's blob joined the log."""

    attempt: str
    status: int
    fields: dict[str, Any]
    head: str = ""
    session_id: str = ""
    committed: bool = False
    body: bytes | None = None
    large_body_bytes: int = 0  # the size of a body that is too large for mail


class Pull(msgspec.Struct, tag="pull"):
    """Lets a worker publish an attempt's large reply up to byte `end`. With no channel, it is not wanted."""

    attempt: str
    channel: str
    end: int


Mail = Order | Answer | Pull
_decode = msgspec.msgpack.Decoder(Mail).decode


async def send(link: Link, process_id: str, mail: Mail) -> None:
    prefix = keys.process(process_id)
    await link.send(prefix, _SEND(prefix, msgspec.msgpack.encode(mail)))


class Reader:
    """Reads one process's Stream."""

    def __init__(self, link: Link, process_id: str, deliver: Callable[[Mail], None]) -> None:
        self._link = link
        self._prefix = keys.process(process_id)
        self._deliver = deliver
        self._delivered: list[bytes] = []

    async def deliver_next(self) -> None:
        """Waits up to a second for mail, and delivers it."""
        # Always from the start, removing what was read: after a failover, ids need not follow the last one.
        calls = [_REMOVE(self._prefix, *self._delivered)] if self._delivered else []
        calls.append((b"XREAD", b"COUNT", 256, b"BLOCK", 1000, b"STREAMS", self._prefix + keys.MAILBOX, b"0"))
        streams = (await self._link.listen(self._prefix, *calls))[-1]
        entries = streams[0][1] if streams else []
        self._delivered = [entry_id for entry_id, _ in entries]
        for _, fields in entries:
            try:
                self._deliver(_decode(fields[1]))
            except msgspec.DecodeError:
                _log.error("mail could not be read; do all processes run the same version of gradwire?")
