"""One command at a time for each session, in order of arrival."""

import asyncio
from collections import deque


class Turns:
    def __init__(self) -> None:
        self._queues: dict[str, deque[asyncio.Future[None]]] = {}

    def busy(self, name: str) -> bool:
        return name in self._queues

    @property
    def sessions(self) -> int:
        """How many sessions have a command running."""
        return len(self._queues)

    @property
    def depth(self) -> int:
        """How many commands are running or waiting."""
        return sum(1 + len(queue) for queue in self._queues.values())

    async def take(self, name: str) -> None:
        if name not in self._queues:
            self._queues[name] = deque()
            return
        turn = asyncio.get_running_loop().create_future()
        self._queues[name].append(turn)
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                self.release(name)
            raise

    def release(self, name: str) -> None:
        queue = self._queues[name]
        while queue:
            turn = queue.popleft()
            if not turn.cancelled():
                turn.set_result(None)
                return
        del self._queues[name]
