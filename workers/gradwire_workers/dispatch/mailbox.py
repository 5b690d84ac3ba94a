"""Each process's Redis Stream, which brings it commands and replies.

Mail is kept out of Redis's file and replicas, and may be lost: the sender repeats it until it is answered.
"""

import asyncio
from collections.abc import Callable
from typing import Any

import msgspec

from gradwire.errors import Unavailable
from gradwire_workers.session.command import Command
from gradwire_workers.store import keys
from gradwire_workers.store.blobs import Blob
from gradwire_workers.store.link import Link
from gradwire_workers.store.script import Script

MAIL_TTL_S = 60

_SEND = Script(
    f"""
    redis.set_repl(redis.REPL_NONE)
    redis.call('XADD', MAILBOX, '*', 'mail', ARGV[1])
    redis.call('EXPIRE', MAILBOX, {MAIL_TTL_S})""",
    when_full=True,
)
_REMOVE = Script("redis.set_repl(redis.REPL_NONE) redis.call('XDEL', MAILBOX, unpack(ARGV))", when_full=True)


class Order(msgspec.Struct, tag="order"):
    sender: str
    attempt: str
    ticket: str  # empty for a read
    command: Command
    blob: Blob | None


class Answer(msgspec.Struct, tag="answer"):
    """From status 400 up, `fields` is a problem. `committed` says that the order's blob joined the log."""

    attempt: str
    session: str
    status: int
    fields: dict[str, Any]
    head: str = ""
    blob: Blob | None = None
    committed: bool = False


_decode = msgspec.msgpack.Decoder(Order | Answer).decode


async def send(link: Link, process_id: str, mail: Order | Answer) -> None:
    prefix = keys.process(process_id)
    await link.read(prefix, _SEND(prefix, msgspec.msgpack.encode(mail)))


async def listen(link: Link, process_id: str, deliver: Callable[[Order | Answer], None]) -> None:
    prefix = keys.process(process_id)
    done: list[bytes] = []
    # Always from the start, removing what was read: after a failover, ids need not follow the last one seen.
    read = (b"XREAD", b"COUNT", 256, b"BLOCK", 1000, b"STREAMS", prefix + keys.MAILBOX, b"0")
    while True:
        try:
            streams = (await link.listen(prefix, *([_REMOVE(prefix, *done)] if done else []), read))[-1]
        except Unavailable:
            await asyncio.sleep(0.1)
            continue
        entries = streams[0][1] if streams else []
        done = [entry_id for entry_id, _ in entries]
        for _, (_, packed) in entries:
            deliver(_decode(packed))
