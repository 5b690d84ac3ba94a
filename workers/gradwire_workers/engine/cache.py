"""The resident sessions, within a limit of bytes. The least recently used leave first."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable

from gradwire.errors import NoRoom, Overloaded
from gradwire_workers.engine.log_size import LOG_ALLOWANCE_BYTES
from gradwire_workers.engine.resident import Resident
from gradwire_workers.runtime.schema import quoted

_SESSION_OVERHEAD_BYTES = 8 << 10
_RECEIPT_BYTES = 600
_PATIENCE_S = 30.0


class Cache:
    def __init__(self, capacity_bytes: int, busy: Callable[[str], bool]) -> None:
        self.capacity_bytes = capacity_bytes
        self.used_bytes = 0
        self.evictions = 0
        self.residents: OrderedDict[str, Resident] = OrderedDict()
        self._reserved: dict[str, int] = {}
        self._busy = busy
        self._newcomers = asyncio.Lock()  # first come, first served, or small ones would starve a large one
        self._missing_bytes = 0

    @property
    def log_allowance_bytes(self) -> int:
        """Each session's share. A small worker has less, since the logs of sessions that it evicts stay."""
        return min(LOG_ALLOWANCE_BYTES, self.capacity_bytes // 64) // max(1, len(self.residents))

    def get(self, name: str) -> Resident | None:
        if name in self.residents:
            self.residents.move_to_end(name)
        return self.residents.get(name)

    def keep(self, name: str, resident: Resident) -> None:
        """Admits a session that has its reservation, or counts again one that was written to."""
        self.residents[name] = resident
        self._count(name, resident.footprint + len(resident.receipts) * _RECEIPT_BYTES)
        while self.used_bytes > self.capacity_bytes and self.evict_one():
            pass

    def drop(self, name: str) -> None:
        self.residents.pop(name, None)
        self.used_bytes -= self._reserved.pop(name, 0)

    def end_turn(self, name: str) -> None:
        """Drops the session if its arrays are uncommitted, or if another is waiting for memory.

        A session whose commands never pause is never idle, so this is the only moment to evict it.
        """
        resident = self.residents.get(name)
        if resident is None or resident.dirty:
            self.drop(name)
        elif self._missing_bytes > 0:
            self._evict(name)

    async def reserve(self, name: str, footprint: int) -> None:
        """Sets aside a session's bytes before they are taken. The caller holds the session's turn."""
        wanted = footprint + _SESSION_OVERHEAD_BYTES
        if wanted > self.capacity_bytes:
            raise NoRoom(
                f"session {quoted(name)} needs {wanted} bytes with its optimizer state, and a worker holds "
                f"{self.capacity_bytes}; see --memory",
                needed_bytes=wanted,
            )
        growth = wanted - self._reserved.get(name, 0)
        if name not in self._reserved or self._make_room(growth):
            give_up = time.monotonic() + _PATIENCE_S
            async with self._newcomers:
                try:
                    while missing := self._make_room(growth):
                        if time.monotonic() > give_up:
                            raise Overloaded("the worker's memory is taken by sessions that are in use")
                        self._missing_bytes = missing
                        await asyncio.sleep(0.002)
                finally:
                    self._missing_bytes = 0
        self._count(name, footprint)

    def evict_one(self) -> bool:
        """Drops the least recently used idle session, if there is one. It is all stored already."""
        name = next((name for name in self.residents if not self._busy(name)), None)
        if name is not None:
            self._evict(name)
        return name is not None

    def _make_room(self, growth: int) -> int:
        """Evicts idle sessions until `growth` fits, and returns how many bytes are still missing."""
        while growth > 0 and self.used_bytes + growth > self.capacity_bytes and self.evict_one():
            pass
        return max(0, min(growth, self.used_bytes + growth - self.capacity_bytes))

    def _evict(self, name: str) -> None:
        self._missing_bytes -= self._reserved.get(name, 0)
        self.evictions += 1
        self.drop(name)

    def _count(self, name: str, footprint: int) -> None:
        wanted = footprint + _SESSION_OVERHEAD_BYTES
        self.used_bytes += wanted - self._reserved.get(name, 0)
        self._reserved[name] = wanted
