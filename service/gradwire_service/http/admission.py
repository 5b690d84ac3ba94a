"""Lets a session's large contributions in a few at a time.

A round's clients all upload at once, and the worker takes them one by one. Those that wait here stay in their
senders' memory, rather than in both this process and Redis.
"""

import asyncio
import weakref
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from gradwire_service.http.peer import Peer

LEAST_BYTES = 1 << 20
_PLACES = 4
_BYTES_A_SECOND = 400e6  # about as fast as a worker commits


class UploadLimiter:
    def __init__(self) -> None:
        self._inside: list[Peer] = []
        self._queue = asyncio.Lock()
        self._left = asyncio.Event()

    @asynccontextmanager
    async def entered(self, peer: Peer, size: int) -> AsyncIterator[None]:
        async with self._queue:
            while len(self._inside) >= _PLACES:
                self._left.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout(size / _BYTES_A_SECOND):
                        await self._left.wait()
                # If all those inside are still uploading, the worker is idle, so one more may come in.
                if all(other.more_body for other in self._inside):
                    break
            self._inside.append(peer)
        try:
            yield
        finally:
            self._inside.remove(peer)
            self._left.set()


_limiters: weakref.WeakValueDictionary[str, UploadLimiter] = weakref.WeakValueDictionary()


def limiter_for(session: str) -> UploadLimiter:
    return _limiters.setdefault(session, UploadLimiter())
