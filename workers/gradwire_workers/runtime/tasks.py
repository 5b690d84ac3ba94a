"""Background tasks that are neither garbage-collected nor silent when they fail."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from gradwire.errors import Unavailable

_log = logging.getLogger("gradwire.tasks")

_PAUSE_AFTER_FAILURE_S = 0.1


class Tasks:
    def __init__(self) -> None:
        self._running: set[asyncio.Task[None]] = set()
        self.failing: set[str] = set()  # The repeated jobs whose latest run failed.

    def repeat(self, job: str, work: Callable[[], Awaitable[object]], pause_s: float) -> None:
        """Runs `work` after each pause, until `close`. No error ends it."""
        self.start(self._repeat(job, work, pause_s))

    async def _repeat(self, job: str, work: Callable[[], Awaitable[object]], pause_s: float) -> None:
        while True:
            await asyncio.sleep(pause_s)
            try:
                await work()
                self.failing.discard(job)
            except Unavailable:  # Requests report that Redis is away.
                await asyncio.sleep(_PAUSE_AFTER_FAILURE_S)
            except Exception:
                if job not in self.failing:  # Once, or a lasting fault would flood the log.
                    _log.exception("a background job failed, and will be tried again", extra={"job": job})
                self.failing.add(job)
                await asyncio.sleep(_PAUSE_AFTER_FAILURE_S)

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._finished)
        return task

    async def close(self, patience_s: float = 0.0) -> None:
        """Gives the tasks, and any that they start, time to finish; then cancels the rest."""
        clock = asyncio.get_running_loop().time
        end = clock() + patience_s
        while self._running and clock() < end:
            await asyncio.wait(self._running, timeout=end - clock())
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._running.discard(task)
        error = None if task.cancelled() else task.exception()
        if isinstance(error, Unavailable):
            _log.warning("a background task gave up", extra={"why": error.detail})
        elif error:
            _log.error("a background task failed", exc_info=error)
