"""The resident sessions, within a limit of bytes. The least recently used leave first."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable

from gradwire.errors import NoRoom, Overloaded
from gradwire_workers.engine.resident import Resident
from gradwire_workers.schema import quoted

_SESSION_OVERHEAD_BYTES = 8 << 10
_PATIENCE_S = 30.0


class Cache:
    def __init__(self, capacity_bytes: int, busy: Callable[[str], bool]) -> None:
        self.capacity_bytes = capacity_bytes
        self.used_bytes = 0
        self.evictions = 0
        self.residents: OrderedDict[str, Resident] = OrderedDict()
        self._reserved: dict[str, int] = {}
        self._busy = busy

    def get(self, name: str) -> Resident | None:
        if name in self.residents:
            self.residents.move_to_end(name)
        return self.residents.get(name)

    def drop(self, name: str) -> None:
        self.residents.pop(name, None)
        self.used_bytes -= self._reserved.pop(name, 0)

    async def reserve(self, name: str, footprint: int) -> None:
        """Sets aside a session's bytes before they are taken. The caller holds the session's turn."""
        wanted = footprint + _SESSION_OVERHEAD_BYTES
        if wanted > self.capacity_bytes:
            raise NoRoom(
                f"session {quoted(name)} needs {wanted} bytes with its optimizer state, and a worker holds "
                f"{self.capacity_bytes}; see --memory"
            )
        growth, give_up = wanted - self._reserved.get(name, 0), time.monotonic() + _PATIENCE_S
        while self.used_bytes + growth > self.capacity_bytes:
            if not self.evict_one():
                if time.monotonic() > give_up:
                    raise Overloaded("the worker's memory is taken by sessions that are in use")
                await asyncio.sleep(0.005)
        self.used_bytes += growth
        self._reserved[name] = wanted

    def evict_one(self) -> bool:
        """Nothing is written: Redis has it all."""
        name = next((name for name in self.residents if not self._busy(name)), None)
        if name is not None:
            self.drop(name)
            self.evictions += 1
        return name is not None
