"""Lets a session's large contributions in a few at a time.

A round's clients all upload at once, and the worker takes them one by one. Those that wait here stay in their
senders' memory, rather than in both this process and Redis.
"""

import asyncio
import weakref
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from gradwire_service.http.uvicorn_peer import Connection

LEAST_BYTES = 1 << 20
_PLACES = 4
_BYTES_A_SECOND = 400e6  # about as fast as a worker commits


class UploadLimiter:
    def __init__(self) -> None:
        self._inside: list[Connection] = []
        self._queue = asyncio.Lock()
        self._left = asyncio.Event()

    @asynccontextmanager
    async def entered(self, connection: Connection, size: int) -> AsyncIterator[None]:
        async with self._queue:
            while len(self._inside) >= _PLACES:
                self._left.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout(size / _BYTES_A_SECOND):
                        await self._left.wait()
                # Slow senders hold up nobody: while the worker has nothing to do, more come in.
                if all(other.cycle.more_body for other in self._inside):
                    break
            self._inside.append(connection)
        try:
            yield
        finally:
            self._inside.remove(connection)
            self._left.set()


_limiters: weakref.WeakValueDictionary[str, UploadLimiter] = weakref.WeakValueDictionary()


def limiter_for(session: str) -> UploadLimiter:
    return _limiters.setdefault(session, UploadLimiter())
