"""Finds the Redis server for a key, be it standalone, behind Sentinel or in a Cluster, and retries."""

import asyncio
import bisect
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any

from redis import exceptions as errors
from redis.crc import key_slot

from gradwire.errors import NoRoom, Unavailable
from gradwire_workers.redis import failures, keys
from gradwire_workers.redis.address import Address, Endpoint
from gradwire_workers.redis.node import Node, Quorum, Subscription
from gradwire_workers.redis.script import Call

_PATIENCE_S = 5.0
_DISCOVERY_S = 2.0
_FULL = "Redis is at its maxmemory; delete sessions, or give it more memory"


class Link:
    """Every call made through a link must be safe to repeat."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self.clustered = False
        self.quorum = Quorum()
        self.resend_count = 0  # how often a call that may have run was sent again
        self._nodes: dict[Endpoint, Node] = {}
        self._sentinels = [Node(seed, address.sentinel_options) for seed in address.seeds if address.master]
        self._masters: list[Node] = []  # one for each range of slots
        self._first_slots: list[int] = []
        self._stale = True
        self._discovering = asyncio.Lock()

    async def send(self, prefix: str, *calls: Call) -> list[Any]:
        """Small calls, pipelined with whatever else is waiting."""
        return await self._retry(prefix, lambda node: node.plain.submit((prefix, calls)))

    async def send_durably(self, prefix: str, *calls: Call) -> list[Any]:
        """As `send`, and returns once all that these calls wrote or saw is as durable as was chosen."""
        return await self._retry(prefix, lambda node: node.durable.submit((prefix, calls)))

    async def transfer(self, prefix: str, *calls: Call) -> list[Any]:
        """Bulky calls, on a connection of their own."""
        return await self._retry(prefix, lambda node: node.execute_bulky(calls))

    async def listen(self, prefix: str, *calls: Call) -> list[Any]:
        """Calls of which the last blocks for up to a second."""
        return await self._retry(prefix, lambda node: node.execute(calls, _PATIENCE_S))

    @contextlib.asynccontextmanager
    async def subscription(self, prefix: str) -> AsyncIterator[Subscription]:
        """A channel under `prefix`, for the caller alone. Nothing is retried."""
        try:
            async with (await self._master(prefix)).subscription(prefix + keys.LARGE_REPLY) as subscription:
                yield subscription
        except errors.OutOfMemoryError:
            raise NoRoom(_FULL) from None
        except failures.ANY as error:
            self._stale = True
            raise failures.permanent(error, self.address.shown) or self._unavailable(error) from None

    async def has_room(self, prefix: str, spend_bytes: int, keep_bytes: int) -> bool:
        async def ask(node: Node) -> list[bool]:
            return [await node.has_room(spend_bytes, keep_bytes)]

        return (await self._retry(prefix, ask))[0]

    @property
    def used_bytes(self) -> int:
        """Redis's memory, when it was last measured."""
        return sum(node.used_bytes for node in set(self._masters))

    async def free_bytes(self) -> float:
        """The room below `maxmemory` on the fullest master."""

        async def ask(_: Node) -> list[float]:
            return [await node.measure() for node in set(self._masters)]

        return min(await self._retry(keys.FLEET, ask))

    async def masters(self) -> list[Node]:
        self._stale = True
        await self._discover()
        return list(dict.fromkeys(self._masters))

    async def known_replicas(self) -> int:
        """How many replicas the Sentinels have heard of, attached or not."""
        asked = (
            node.ask("SENTINEL", "REPLICAS", self.address.master, timeout_s=_DISCOVERY_S)
            for node in self._sentinels
        )
        answers = await asyncio.gather(*asked, return_exceptions=True)
        return max((len(answer) for answer in answers if isinstance(answer, list)), default=0)

    def wait_for(self, quorum: Quorum) -> None:
        self.quorum = quorum
        for node in self._nodes.values():
            node.require(quorum)

    async def recount(self) -> None:
        """Lets a process that writes nothing notice that a promoted master has all its replicas again."""
        for node in set(self._masters):
            await self._ignoring_failure(node.recount())

    async def close(self) -> None:
        for node in (*self._nodes.values(), *self._sentinels):
            await node.close()

    async def _retry[T](self, prefix: str, attempt: Callable[[Node], Awaitable[list[T]]]) -> list[T]:
        give_up = time.monotonic() + _PATIENCE_S
        pause_s = 0.005
        in_doubt = False
        node = None
        while True:
            try:
                node = await self._master(prefix)
                replies = await attempt(node)
                _raise_first(replies)
                return replies
            except failures.ANY as error:
                if isinstance(error, errors.OutOfMemoryError) and not in_doubt:
                    raise NoRoom(_FULL) from None
                if refusal := failures.permanent(error, self.address.shown):
                    raise refusal from None
                if time.monotonic() + pause_s > give_up:
                    self._stale = True
                    raise self._unavailable(error) from None
                if isinstance(error, errors.NoScriptError) and node:
                    await self._ignoring_failure(node.load_scripts())
                else:
                    # ASK is not followed: a session waits out the migration of its slot, then finds it moved.
                    self._stale = True
                    in_doubt = True
                    self.resend_count += 1
                    await asyncio.sleep(pause_s)
                    pause_s = min(2 * pause_s, 0.25)

    async def _master(self, prefix: str) -> Node:
        if self._stale:
            await self._discover()
        place = bisect.bisect(self._first_slots, key_slot(prefix.encode())) if self.clustered else 1
        return self._masters[place - 1]

    def _unavailable(self, error: Exception) -> Unavailable:
        return Unavailable(
            f"Redis at {self.address.shown} is not available: {str(error)[:200] or 'timed out'}"
        )

    @staticmethod
    async def _ignoring_failure(work: Awaitable[None]) -> None:
        with contextlib.suppress(*failures.ANY):  # the next attempt meets the same failure, and handles it
            await work

    def _node(self, endpoint: Endpoint) -> Node:
        if endpoint not in self._nodes:
            self._nodes[endpoint] = Node(endpoint, self.address.options)
            self._nodes[endpoint].require(self.quorum)
        return self._nodes[endpoint]

    async def _discover(self) -> None:
        async with self._discovering:
            if not self._stale:
                return
            sources = self._sentinels or [
                *map(self._node, dict.fromkeys([*self.address.seeds, *self._nodes]))
            ]
            # All are asked at once, so that one that hangs delays nothing.
            asked = [asyncio.ensure_future(self._ask(source)) for source in sources]
            try:
                layout = await _first_success(asked)
            finally:
                for task in asked:
                    task.cancel()
                await asyncio.gather(*asked, return_exceptions=True)
            self._first_slots = [first for first, _ in layout]
            self._masters = [node for _, node in layout]
            self._stale = False

    async def _ask(self, source: Node) -> list[tuple[int, Node]]:
        if master := self.address.master:
            found = await source.ask("SENTINEL", "GET-MASTER-ADDR-BY-NAME", master, timeout_s=_DISCOVERY_S)
            if not found:
                raise errors.ConnectionError(f"the Sentinels know no master named {master!r}")
            node = self._node((found[0].decode(), int(found[1])))
            if (await node.ask("ROLE", timeout_s=_DISCOVERY_S))[0] != b"master":
                raise errors.ConnectionError("a failover is under way")
            return [(0, node)]
        if b"cluster_enabled:1" not in await source.ask("INFO", "cluster", timeout_s=_DISCOVERY_S):
            return [(0, source)]
        self.clustered = True
        slots = await source.ask("CLUSTER", "SLOTS", timeout_s=_DISCOVERY_S)
        ranges = sorted(slots, key=lambda item: item[0])
        if not ranges:
            raise errors.ConnectionError("the Cluster has no slots assigned")
        default = self.address.seeds[0][0]
        layout = []
        for first_slot, _, (host, port, *_), *_ in ranges:
            layout.append((first_slot, self._node((host.decode() if host else default, port))))
        return layout


async def _first_success[T](tasks: Sequence[asyncio.Task[T]]) -> T:
    """The first result to come. If all of them fail, it raises the last one's error."""
    answers = asyncio.as_completed(tasks)
    for _ in tasks[1:]:
        with contextlib.suppress(*failures.ANY):
            return await next(answers)
    return await next(answers)


def _raise_first(replies: Sequence[Any]) -> None:
    last = replies[-1]
    # EXEC's reply holds those of its calls.
    for reply in (*replies, *(last[-1:] if isinstance(last, list) else ())):
        if isinstance(reply, Exception):
            raise reply
