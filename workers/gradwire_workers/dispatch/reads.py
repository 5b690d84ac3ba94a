"""Reads of all parameters, and waits for a new version. Everyone who reads a version shares one reply."""

import asyncio
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from gradwire.errors import Error, NotFound
from gradwire_workers.commands import verbs
from gradwire_workers.commands.messages import UNCHANGED, Command, Reply
from gradwire_workers.dispatch import Dispatcher
from gradwire_workers.redis.link import Link
from gradwire_workers.runtime.batcher import Batcher
from gradwire_workers.runtime.schema import quoted
from gradwire_workers.runtime.tasks import Tasks
from gradwire_workers.store import index

_POLL_S = 0.02
_POLL_S_A_SESSION = 0.001

_Key = tuple[str, str | None, bool]  # A session's name, the dtype that is asked for, and `averaged`.
_Seen = index.Place | None  # None if the session is gone.


class _Watch:
    """Those who wait on one session, by the place that each saw last."""

    def __init__(self) -> None:
        self.waiters: dict[_Seen, set[asyncio.Future[_Seen]]] = {}
        self.look_now = asyncio.Event()

    def wake(self, seen: _Seen, found: _Seen) -> None:
        for waiter in self.waiters.get(seen, ()):
            if not waiter.done():
                waiter.set_result(found)


class Reads:
    def __init__(self, link: Link, dispatcher: Dispatcher, tasks: Tasks) -> None:
        self._link = link
        self._dispatcher = dispatcher
        self._tasks = tasks
        self._queues: weakref.WeakValueDictionary[_Key, Batcher[None, Reply]] = weakref.WeakValueDictionary()
        self._latest: weakref.WeakValueDictionary[_Key, Reply] = weakref.WeakValueDictionary()
        self._watches: dict[str, _Watch] = {}
        self._closing = False

    async def current(self, name: str, dtype: str | None, averaged: bool = False) -> Reply:
        # A read that is under way may predate this request, so this one joins the next.
        key = (name, dtype, averaged)
        queue = self._queues.get(key)
        if queue is None:
            queue = Batcher(partial(self._read, key), most=1 << 20)
            self._queues[key] = queue
        return await queue.submit(None)

    async def after(
        self, name: str, dtype: str | None, version: int, wait_s: float, averaged: bool = False
    ) -> Reply | None:
        """The parameters once their version is above `version`, or None if the wait ends without one."""
        place = await self._wait(name, lambda place: place.version > version, wait_s)
        if place is None:
            return None
        reply = await self.current(name, dtype, averaged)
        if reply.session_id != place.id:
            raise _gone(name)
        # The write that ended the wait may not have been durable yet, and a failover may have lost it.
        return reply if reply.fields["version"] > version else None

    async def past_turn(self, name: str, turn: str, wait_s: float) -> bool:
        """Waits until the session's turn is another. False if `wait_s` passes first."""
        return await self._wait(name, lambda place: place.turn not in ("", turn), wait_s) is not None

    def notify_write(self, name: str, version: int | None) -> None:
        """Spares the waiters a polling interval after a write through this process that may concern them."""
        watch = self._watches.get(name)
        if watch and any(seen and seen.version != version for seen in watch.waiters):
            watch.look_now.set()

    def end_waits(self) -> None:
        self._closing = True
        for watch in self._watches.values():
            for seen in watch.waiters:
                watch.wake(seen, seen)

    async def _read(self, key: _Key, readers: Sequence[None]) -> list[Reply]:
        held = self._latest.get(key)
        name, dtype, averaged = key
        fields = {"dtype": dtype, "averaged": averaged}
        command = Command("read", name, fields=fields, known_head=held.head if held else "")
        reply = await self._dispatcher.submit(command)
        if held and reply.status == UNCHANGED:
            reply = held
        self._latest[key] = reply
        return [reply] * len(readers)

    async def _wait(
        self, name: str, has_come: Callable[[index.Place], bool], wait_s: float
    ) -> index.Place | None:
        """The session's place once it is one that `has_come`, or None if `wait_s` passes first."""
        end = time.monotonic() + wait_s
        place = await index.place(self._link, name)
        if place is None:
            raise verbs.missing(name)
        while not has_come(place):
            if self._closing or time.monotonic() >= end:
                return None
            found = await self._change(name, place, end - time.monotonic())
            if found is None or found.id != place.id:
                raise _gone(name)
            place = found
        return place

    async def _change(self, name: str, seen: _Seen, wait_s: float) -> _Seen:
        if name not in self._watches:
            self._watches[name] = _Watch()
            self._tasks.start(self._poll(name, self._watches[name]))
        waiters = self._watches[name].waiters
        waiter: asyncio.Future[_Seen] = asyncio.get_running_loop().create_future()
        waiters.setdefault(seen, set()).add(waiter)
        try:
            return await asyncio.wait_for(waiter, wait_s)
        except TimeoutError:
            return seen
        finally:
            waiters[seen].remove(waiter)
            if not waiters[seen]:
                del waiters[seen]

    async def _poll(self, name: str, watch: _Watch) -> None:
        try:
            while watch.waiters:
                watch.look_now.clear()
                # Only what was seen before this look, since a later waiter may have seen something newer.
                earlier = set(watch.waiters)
                with suppress(Error):  # The waiters meet a lasting one themselves, with their next request.
                    found = await index.place(self._link, name)
                    for seen in earlier - {found}:
                        watch.wake(seen, found)
                with suppress(TimeoutError):
                    async with asyncio.timeout(_POLL_S + _POLL_S_A_SESSION * len(self._watches)):
                        await watch.look_now.wait()
        finally:
            del self._watches[name]


def _gone(name: str) -> NotFound:
    return NotFound(f"session {quoted(name)} was deleted or replaced during the wait")
