"""One open connection to Redis. Only this file touches redis-py's private attributes.

redis-py connects and signs in. Its streams would then add 4% to a small step, so this reads the socket.
"""

import asyncio
import socket
from collections import deque
from collections.abc import Sequence
from typing import Any

import hiredis
from redis.asyncio.connection import AbstractConnection
from redis.exceptions import ConnectionError as Disconnected

from gradwire_workers.redis.script import Call

_SEND_BUFFER_BYTES = 4 << 20


class Wire(asyncio.Protocol):
    """For one caller at a time. After any failure it is of no more use."""

    def __init__(self, connection: AbstractConnection) -> None:
        assert connection._writer
        self._connection = connection
        self._transport: Any = connection._writer.transport
        self._reader = hiredis.Reader(replyError=connection._parser.parse_error, protocolError=Disconnected)
        self._replies: deque[Any] = deque()
        self._wanted = 0
        self._waiter: asyncio.Future[None] | None = None
        self._failure = ""
        self._transport.set_protocol(self)

    @classmethod
    async def open(cls, connection: AbstractConnection) -> Wire:
        try:
            await connection.connect()  # type: ignore[no-untyped-call]
        except BaseException:
            await connection.disconnect(nowait=True)
            raise
        wire = cls(connection)
        # Unlike TCP's, a Unix socket's buffer does not grow, and Redis would get a chunk in five instalments.
        own = wire._transport.get_extra_info("socket")
        if own.family == socket.AF_UNIX:
            own.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
        return wire

    def send(self, calls: Sequence[Call]) -> None:
        if self._transport.is_closing():
            raise Disconnected("the connection was closed")
        packed: list[Any] = []
        for call in calls:
            # hiredis packs much faster than redis-py, but would copy a chunk, which always comes third.
            if len(call) > 2 and type(call[2]) is memoryview:
                packed += self._connection.pack_command(*call)
            else:
                packed.append(hiredis.pack_command(call))
        self._transport.writelines(packed)

    async def receive(self, count: int, timeout_s: float) -> list[Any] | None:
        """The next replies, or None if the time passes first. A refused call's reply is its exception."""
        if len(self._replies) < count and not self._failure:
            loop = asyncio.get_running_loop()
            self._wanted = count
            self._waiter = loop.create_future()
            timer = loop.call_later(timeout_s, self._wake)
            try:
                await self._waiter
            finally:
                timer.cancel()
        if len(self._replies) >= count:
            return [self._replies.popleft() for _ in range(count)]
        if self._failure:
            raise Disconnected(self._failure)
        return None

    async def close(self) -> None:
        self._transport.abort()
        await self._connection.disconnect(nowait=True)

    def data_received(self, data: bytes) -> None:
        self._reader.feed(data)
        reply = self._reader.gets()
        while reply is not False:
            self._replies.append(reply)
            reply = self._reader.gets()
        if len(self._replies) >= self._wanted:
            self._wake()

    def connection_lost(self, exc: Exception | None) -> None:
        self._failure = str(exc or "") or "the connection was closed"
        self._wake()

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
