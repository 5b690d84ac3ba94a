"""One Redis server: pipelines on pooled connections, and group commit."""

import asyncio
import secrets
import socket
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, NamedTuple

import hiredis
from redis.asyncio.connection import AbstractConnection, Connection, UnixDomainSocketConnection
from redis.exceptions import RedisError, ResponseError

from gradwire_workers.batcher import Batcher
from gradwire_workers.store.address import Endpoint
from gradwire_workers.store.script import Call, Script

_TIMEOUT_S = 15.0
_REPLICA_WAIT_MS = 2000
_MOST_CONNECTIONS = 32
_ROOM_CHECK_S = 1.0

_SYNC = Script(
    "redis.set_repl(redis.REPL_REPLICA) redis.call('SET', SYNC, 1) return redis.call('DEL', SYNC)",
    when_full=True,
)


class TooFewReplicas(RedisError):
    pass


def _pack(connection: AbstractConnection, calls: Sequence[Call]) -> list[bytes]:
    """hiredis packs much faster than redis-py, but would copy a chunk, which always comes third."""
    packed: list[bytes] = []
    for call in calls:
        if len(call) > 2 and type(call[2]) is memoryview:
            packed += connection.pack_command(*call)
        else:
            packed.append(hiredis.pack_command(call))
    return packed


class _RoomyUnixConnection(UnixDomainSocketConnection):
    """Unlike TCP's, a Unix socket's buffer does not grow, and Redis would get a chunk in five instalments."""

    async def _connect(self) -> None:
        await super()._connect()  # type: ignore[no-untyped-call]
        assert self._writer
        self._writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)


class Quorum(NamedTuple):
    """How many replicas must confirm a write: `promoted` from a promotion until the master has `full`."""

    full: int = 0
    promoted: int = 0


class Subscription:
    def __init__(self, connection: AbstractConnection, channel: str) -> None:
        self.connection, self.channel = connection, channel

    async def open(self) -> None:
        if not self.connection.is_connected:
            async with asyncio.timeout(_TIMEOUT_S):
                await self.connection.send_command(b"SSUBSCRIBE", self.channel, check_health=False)
                await self.connection.read_response()

    async def receive(self, timeout_s: float) -> bytes | None:
        """The next message, or None if the time passes first."""
        message = await self.connection.read_response(timeout=timeout_s)
        if message and message[0] != b"smessage":
            raise RedisError("the channel's slot has moved")
        return message[2] if message else None


class Node:
    """Nothing here retries: `Link` does, since the right server may be another one by then."""

    def __init__(self, endpoint: Endpoint, options: dict[str, Any]) -> None:
        self.replicas, self._quorum = 0, Quorum()
        self.reign = ""  # its replication id, when it was last seen as a master
        self._options = {**options, **({"host": endpoint[0], "port": endpoint[1]} if endpoint[0] else {})}
        self._kind: type[AbstractConnection] = self._options.pop("connection_class", Connection)
        if self._kind is UnixDomainSocketConnection:
            self._kind = _RoomyUnixConnection
        self._idle: list[AbstractConnection] = []
        self._slots = asyncio.Semaphore(_MOST_CONNECTIONS)
        self._subscribers = asyncio.Semaphore(_MOST_CONNECTIONS)
        self._subscriptions: dict[str, list[Subscription]] = {}
        # Two queues, so that heartbeats and mail never wait for replicas.
        self.durable = Batcher(partial(self._pipeline, durable=True), most=256)
        self.plain = Batcher(partial(self._pipeline, durable=False))
        self._free_bytes, self._free_at = 0.0, 0.0

    async def execute(self, calls: Sequence[Call], timeout_s: float = _TIMEOUT_S) -> list[Any]:
        """The replies to calls made in one pipeline. A refused call's reply is its exception."""
        connection = self._idle.pop() if self._idle else self._connect()
        replies: list[Any] = []
        try:
            async with asyncio.timeout(timeout_s):
                await connection.send_packed_command(_pack(connection, calls), check_health=False)
                for _ in calls:
                    try:
                        replies.append(await connection.read_response())
                    except ResponseError as error:
                        replies.append(error.with_traceback(None))
        except BaseException:
            await connection.disconnect(nowait=True)
            await self.close()  # the others have most likely died with it
            raise
        self._idle.append(connection)
        return replies

    async def alone(self, calls: Sequence[Call]) -> list[Any]:
        """As `execute`, for bulky calls, of which only so many run at once."""
        async with self._slots:
            return await self.execute(calls)

    @asynccontextmanager
    async def subscription(self, stem: str) -> AsyncIterator["Subscription"]:
        """A channel named after `stem`, kept for reuse: Redis 8 refuses a new one while it is full."""
        async with self._subscribers:
            idle = self._subscriptions.setdefault(stem, [])
            taken = idle.pop() if idle else Subscription(self._connect(), stem + secrets.token_hex(8))
            try:
                await taken.open()
                yield taken
            except BaseException:
                await taken.connection.disconnect(nowait=True)  # more may be on its way
                raise
            self._subscriptions.setdefault(stem, []).append(taken)

    async def ask(self, *call: Any, timeout_s: float = _TIMEOUT_S) -> Any:
        (reply,) = await self.execute([call], timeout_s)
        if isinstance(reply, Exception):
            raise reply
        return reply

    async def info(self, *sections: str) -> dict[str, str]:
        replies = [await self.ask("INFO", section) for section in sections]
        return dict(line.split(":", 1) for line in b"".join(replies).decode().splitlines() if ":" in line)

    async def load_scripts(self) -> None:
        await self.execute([("SCRIPT", "LOAD", script.source) for script in Script.all])

    async def has_room(self, spend_bytes: int, keep_bytes: int) -> bool:
        """Whether `keep_bytes` stay free below `maxmemory`. It asks when its estimate is old or tight."""
        self._free_bytes -= spend_bytes
        if self._free_bytes < 2 * keep_bytes or time.monotonic() - self._free_at > _ROOM_CHECK_S:
            self._free_at = time.monotonic()
            info = await self.info("memory")
            used = int(info["used_memory"]) - int(info.get("mem_not_counted_for_evict", 0))
            self._free_bytes = (int(info["maxmemory"]) or float("inf")) - used
        return self._free_bytes >= keep_bytes

    def require(self, quorum: Quorum) -> None:
        self._quorum, self.replicas = quorum, quorum.full

    async def recount(self) -> None:
        """Sets how many replicas to wait for, by what has become of this server."""
        if self._quorum.promoted == self._quorum.full:
            return
        replication = await self.info("replication")
        if replication["role"] != "master":
            return
        # Only a promotion makes another server's history this one's past. A restart must lower nothing.
        reign, past = replication["master_replid"], replication["master_replid2"]
        if self.reign not in (reign, past) and past.strip("0"):
            self.replicas = self._quorum.promoted
        online = sum("state=online" in value for value in replication.values())
        self.reign, self.replicas = reign, max(self.replicas, min(online, self._quorum.full))

    async def close(self) -> None:
        idle = self._idle + [each.connection for spare in self._subscriptions.values() for each in spare]
        self._idle, self._subscriptions = [], {}
        for connection in idle:
            await connection.disconnect(nowait=True)

    def _connect(self) -> AbstractConnection:
        fixed = {
            "protocol": 2,
            "socket_timeout": None,
            "decode_responses": False,
            "socket_read_size": 1 << 20,
        }
        return self._kind(**{"socket_connect_timeout": 2, **self._options, **fixed})

    async def _pipeline(self, items: list[tuple[str, Sequence[Call]]], durable: bool) -> list[list[Any]]:
        calls = [call for _, item in items for call in item]
        if durable and self.replicas:
            rest = iter(await self._replicated(calls, [prefix for prefix, _ in items]))
        else:
            rest = iter(await self.execute(calls))
        return [[next(rest) for _ in item] for _, item in items]

    async def _replicated(self, calls: list[Call], prefixes: list[str]) -> list[Any]:
        # WAIT covers only this connection's writes, so reads and repeats write something first: in two
        # slots, since one of them may be migrating.
        syncs = [_SYNC(prefix) for prefix in list(dict.fromkeys(prefixes))[:2]]
        replies = await self.execute([*calls, *syncs, ("WAIT", self.replicas, _REPLICA_WAIT_MS)])
        *synced, confirmed = replies[len(calls) :]
        for reply in (1 if 1 in synced else synced[0], confirmed):
            if isinstance(reply, Exception):
                raise reply
        needed = self.replicas
        if confirmed < self._quorum.full:
            await self.recount()
        if confirmed < (needed := max(needed, self.replicas)):
            raise TooFewReplicas(f"{confirmed} of {needed} replicas confirmed the write")
        return replies
