"""One Redis server: pipelines on pooled connections, and group commit."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, NamedTuple

from redis.asyncio.connection import AbstractConnection, Connection
from redis.exceptions import ReadOnlyError, RedisError

from gradwire_workers.redis.address import Endpoint
from gradwire_workers.redis.script import Call, Script
from gradwire_workers.redis.wire import Wire
from gradwire_workers.runtime.batcher import Batcher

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


class Quorum(NamedTuple):
    """How many replicas must confirm a write.

    It is `full` as a rule. A master that was just promoted needs only `promoted`, until it has them all.
    """

    full: int = 0
    promoted: int = 0


class Subscription(NamedTuple):
    wire: Wire
    channel: str

    async def receive(self, timeout_s: float) -> bytes | None:
        """The next message, or None if the time passes first."""
        messages = await self.wire.receive(1, timeout_s)
        if not messages:
            return None
        match messages:
            case [[b"smessage", _, bytes(message)]]:
                return message
        raise RedisError("the channel's slot has moved")


class Node:
    """Nothing here retries: `Link` does, since the right server may be another one by then."""

    def __init__(self, endpoint: Endpoint, options: dict[str, Any]) -> None:
        self.replicas = 0
        self._quorum = Quorum()
        self.replication_id = ""  # its replication id, when it was last seen as a master
        self._options = {**options, **({"host": endpoint[0], "port": endpoint[1]} if endpoint[0] else {})}
        self._kind: type[AbstractConnection] = self._options.pop("connection_class", Connection)
        self._idle: list[Wire] = []
        self._closings = 0
        self._slots = asyncio.Semaphore(_MOST_CONNECTIONS)
        self._subscribers = asyncio.Semaphore(_MOST_CONNECTIONS)
        self._subscriptions: dict[str, list[Subscription]] = {}
        # Two queues, so that heartbeats and mail never wait for replicas.
        self.durable = Batcher(partial(self._pipeline, durable=True), most=256)
        self.plain = Batcher(partial(self._pipeline, durable=False))
        self.used_bytes = 0
        self._free_bytes = 0.0
        self._free_at = 0.0

    async def execute(self, calls: Sequence[Call], timeout_s: float = _TIMEOUT_S) -> list[Any]:
        """The replies to calls made in one pipeline. A refused call's reply is its exception."""
        wire = self._idle.pop() if self._idle else await self._connect(timeout_s)
        closings = self._closings
        try:
            replies = await _exchange(wire, calls, timeout_s)
        except BaseException:
            await wire.close()
            await self.close()  # the others have most likely died with it
            raise
        if ReadOnlyError in map(type, replies):
            # After a managed failover the same address leads to the new master, but only on new connections.
            await self.close()
        if closings == self._closings:
            self._idle.append(wire)
        else:
            await wire.close()
        return replies

    async def execute_bulky(self, calls: Sequence[Call]) -> list[Any]:
        """As `execute`, for bulky calls, of which only so many run at once."""
        async with self._slots:
            return await self.execute(calls)

    @asynccontextmanager
    async def subscription(self, stem: str) -> AsyncIterator[Subscription]:
        """A channel named after `stem`, kept for reuse: Redis 8 refuses a new one while it is full."""
        async with self._subscribers:
            idle = self._subscriptions.get(stem)
            taken = idle.pop() if idle else await self._subscribe(stem + secrets.token_hex(8))
            try:
                yield taken
            except BaseException:
                await taken.wire.close()  # more may be on its way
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
        for reply in await self.execute([("SCRIPT", "LOAD", script.source) for script in Script.all]):
            if isinstance(reply, Exception):
                raise reply

    async def has_room(self, spend_bytes: int, keep_bytes: int) -> bool:
        """Whether `keep_bytes` stay free below `maxmemory`. It asks when its estimate is old or tight."""
        self._free_bytes -= spend_bytes
        if self._free_bytes < 2 * keep_bytes or time.monotonic() - self._free_at > _ROOM_CHECK_S:
            await self.measure()
        return self._free_bytes >= keep_bytes

    async def measure(self) -> float:
        """The bytes that are free below `maxmemory`: infinite if it has none. It also sets `used_bytes`."""
        self._free_at = time.monotonic()
        info = await self.info("memory")
        self.used_bytes = int(info.get("used_memory", 0)) - int(info.get("mem_not_counted_for_evict", 0))
        self._free_bytes = (int(info.get("maxmemory", 0)) or float("inf")) - self.used_bytes
        return self._free_bytes

    def require(self, quorum: Quorum) -> None:
        self._quorum = quorum
        self.replicas = quorum.full

    async def recount(self) -> None:
        """Sets how many replicas to wait for, by what has become of this server."""
        if self._quorum.promoted == self._quorum.full:
            return
        replication = await self.info("replication")
        if replication.get("role", "master") != "master":
            return
        # After a promotion, the second id is the old master's, which this server did not have before.
        # After a mere restart it is the server's own, and the number of replicas must not go down.
        replication_id = replication.get("master_replid", "")
        past = replication.get("master_replid2", "")
        if self.replication_id not in (replication_id, past) and past.strip("0"):
            self.replicas = self._quorum.promoted
        online = sum("state=online" in value for value in replication.values())
        self.replication_id = replication_id
        self.replicas = max(self.replicas, min(online, self._quorum.full))

    async def close(self) -> None:
        """Closes the idle connections now, and those in use once they have their replies."""
        self._closings += 1
        idle = self._idle + [each.wire for spare in self._subscriptions.values() for each in spare]
        self._idle = []
        self._subscriptions = {}
        for wire in idle:
            await wire.close()

    async def _connect(self, timeout_s: float) -> Wire:
        options = {"socket_connect_timeout": 2, **self._options, "protocol": 2, "socket_timeout": None}
        options["driver_info"] = None  # Else it sends CLIENT SETINFO, which an ACL user may not.
        async with asyncio.timeout(timeout_s):
            return await Wire.open(self._kind(**options))

    async def _subscribe(self, channel: str) -> Subscription:
        wire = await self._connect(_TIMEOUT_S)
        try:
            (reply,) = await _exchange(wire, [(b"SSUBSCRIBE", channel)], _TIMEOUT_S)
            if isinstance(reply, Exception):
                raise reply
        except BaseException:
            await wire.close()
            raise
        return Subscription(wire, channel)

    async def _pipeline(self, items: list[tuple[str, Sequence[Call]]], durable: bool) -> list[list[Any]]:
        calls = [call for _, item in items for call in item]
        if durable and self.replicas:
            rest = iter(await self._replicated(calls, [prefix for prefix, _ in items]))
        else:
            rest = iter(await self.execute(calls))
        return [[next(rest) for _ in item] for _, item in items]

    async def _replicated(self, calls: list[Call], prefixes: list[str]) -> list[Any]:
        # WAIT covers only this connection's writes, and a read or a repeat makes none. So a dummy write
        # comes first. It is tried in two slots, since one of them may be migrating.
        syncs = [_SYNC(prefix) for prefix in list(dict.fromkeys(prefixes))[:2]]
        replies = await self.execute([*calls, *syncs, ("WAIT", self.replicas, _REPLICA_WAIT_MS)])
        *synced, confirmed = replies[len(calls) :]
        if all(isinstance(reply, Exception) for reply in synced):
            raise synced[0]
        if isinstance(confirmed, Exception):
            raise confirmed
        needed = self.replicas
        if confirmed < self._quorum.full:
            await self.recount()
        needed = max(needed, self.replicas)
        if confirmed < needed:
            raise TooFewReplicas(f"{confirmed} of {needed} replicas confirmed the write")
        return replies


async def _exchange(wire: Wire, calls: Sequence[Call], timeout_s: float) -> list[Any]:
    wire.send(calls)
    replies = await wire.receive(len(calls), timeout_s)
    if replies is None:
        raise TimeoutError
    return replies
