"""Frees the cached sessions that were deleted, or written through another worker."""

import asyncio

from gradwire.errors import Damaged
from gradwire_workers.engine.cache import Cache
from gradwire_workers.engine.turns import Turns
from gradwire_workers.redis.link import Link
from gradwire_workers.store import journal

_AT_ONCE = 64


class Outdated:
    def __init__(self, link: Link, cache: Cache, turns: Turns) -> None:
        self._link = link
        self._cache = cache
        self._turns = turns
        self._unchecked: list[str] = []

    async def drop_some(self) -> None:
        """Each call checks the next few sessions."""
        names = self._unchecked or list(self._cache.residents)
        self._unchecked = names[_AT_ONCE:]
        await asyncio.gather(*map(self._check, names[:_AT_ONCE]))

    async def _check(self, name: str) -> None:
        resident = self._cache.residents.get(name)
        if resident is None or self._turns.busy(name):
            return
        ours = resident.head
        try:
            _, head = await journal.identify(self._link, name)
        except Damaged:
            head = ""
        is_untouched = self._cache.residents.get(name) is resident and resident.head == ours
        if is_untouched and head != ours and not self._turns.busy(name):
            self._cache.drop(name)
