"""Where arithmetic runs: small work on the event loop, in shared launches; large work on threads."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

from gradwire_workers.backends import Backend, Update
from gradwire_workers.commands import verbs
from gradwire_workers.commands.messages import Command
from gradwire_workers.engine.resident import Resident
from gradwire_workers.engine.turns import Turns
from gradwire_workers.runtime.batcher import Batcher
from gradwire_workers.session.arrays import Pending
from gradwire_workers.session.entry import require_finite

# Below this, handing work to a thread takes longer than doing it.
_LIGHT_BYTES = 4 << 20
_UNSHARED_S = 5.0


class SharedLaunchFailed(Exception):
    """A launch that this session shared has failed, perhaps through another's fault."""


class Compute:
    def __init__(self, backend: Backend, turns: Turns) -> None:
        self.backend = backend
        self._turns = turns
        self.counts: Counter[str] = Counter()
        # There are two pools, so that a small session's replay never queues behind large updates.
        self._heavy = ThreadPoolExecutor(4, "gradwire-heavy")
        self._light = ThreadPoolExecutor(4, "gradwire-light")
        # Computing ε can take seconds, for which no other session must wait.
        self._accounting = ThreadPoolExecutor(32, "gradwire-accounting")
        self._launches = Batcher(self.launch)
        # After a shared launch fails, sessions run alone for a while, so that only its cause fails again.
        self._unshared_until = 0.0

    async def call[T, *A](self, weight_bytes: int, work: Callable[[*A], T], *arguments: *A) -> T:
        if weight_bytes <= _LIGHT_BYTES:
            return self._on_device(work, *arguments)
        return await self.in_thread(weight_bytes, work, *arguments)

    async def for_command[T](
        self, resident: Resident | None, command: Command, body_bytes: int, work: Callable[[], T]
    ) -> T:
        """Runs the work of deciding or answering a command."""
        if verbs.may_account(resident.session if resident else None, command):
            return await asyncio.wrap_future(self._accounting.submit(self._on_device, work))
        model_bytes = verbs.work_bytes(resident.session, command, resident.footprint) if resident else 0
        return await self.call(body_bytes + model_bytes, work)

    async def apply[T](
        self, weight_bytes: int, begin: Callable[[], Pending], end: Callable[[Pending], T]
    ) -> T:
        """Runs the updates that `begin` leaves and, if their results are finite, `end`."""
        if weight_bytes > _LIGHT_BYTES:
            return await self.in_thread(weight_bytes, lambda: end(self._run_alone(begin())))
        pending = self._on_device(begin)
        updates = [update for _, update in pending]
        if not self.backend.ready(updates):
            await self.in_thread(weight_bytes, self._run_alone, pending)
        elif updates and time.monotonic() > self._unshared_until and await self._others_are_working():
            require_finite(pending, await self._launches.submit(updates))
        else:
            self._on_device(self._run_alone, pending)
        return self._on_device(end, pending)

    def close(self) -> None:
        for threads in (self._heavy, self._light, self._accounting):
            threads.shutdown(wait=False, cancel_futures=True)

    def _on_device[T, *A](self, work: Callable[[*A], T], *arguments: *A) -> T:
        with self.backend.device():
            return work(*arguments)

    async def in_thread[T, *A](self, weight_bytes: int, work: Callable[[*A], T], *arguments: *A) -> T:
        threads = self._light if weight_bytes <= _LIGHT_BYTES else self._heavy
        return await asyncio.wrap_future(threads.submit(lambda: self._on_device(work, *arguments)))

    async def _others_are_working(self) -> bool:
        """Whether other sessions are at work, once the requests that came with this one have begun."""
        if self._turns.sessions == 1:
            await asyncio.sleep(0)
        return self._turns.sessions > 1

    def _run_alone(self, pending: Pending) -> Pending:
        if pending:
            self.counts["batches"] += 1
            self.counts["batched_writes"] += 1
            require_finite(pending, self.backend.run([update for _, update in pending]))
        return pending

    async def launch(self, sessions: list[Sequence[Update]]) -> list[list[bool]]:
        """Runs many sessions' updates together, and says for each whether its result is finite."""
        self.counts["batches"] += 1
        self.counts["batched_writes"] += len(sessions)
        try:
            finite = iter(self.backend.run([update for updates in sessions for update in updates]))
        except Exception as error:
            if len(sessions) == 1:
                raise
            self._unshared_until = time.monotonic() + _UNSHARED_S
            raise SharedLaunchFailed from error
        return [[*islice(finite, len(updates))] for updates in sessions]
