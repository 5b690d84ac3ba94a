"""Shares out what is scarce: memory for bodies and replies, and places for waiting polls."""

import asyncio
import time
from collections import Counter
from collections.abc import Hashable
from contextlib import suppress
from typing import Any

from gradwire.errors import Overloaded

_SHARES = 8  # one participant gets this fraction at most, or else one request at a time
_REMEMBER_S = 3.0  # longer than Retry-After, so that those turned away still count as waiting


class Budget:
    """Up to `limit` units are held at once. `name` says what they are, and which flag sets it."""

    def __init__(self, limit: int, name: str, queue_s: float) -> None:
        self.limit = limit
        self.name = name
        self.queue_s = queue_s
        self.used = 0
        self.by_owner: Counter[Hashable] = Counter()
        self.readers: Counter[int] = Counter()  # of each shared thing, by its id
        self.queue: dict[asyncio.Future[None], tuple[Hold, int]] = {}
        self._refused_at = -_REMEMBER_S

    @property
    def is_wanted(self) -> bool:
        return bool(self.queue) or time.monotonic() - self._refused_at < _REMEMBER_S

    def refusal(self) -> Overloaded:
        self._refused_at = time.monotonic()
        return Overloaded(f"the server is at its limit of {self.limit} {self.name}; try again shortly")

    def admit_waiting(self) -> None:
        """Lets in the waiting requests that now fit, oldest first. One that does not fit is passed over."""
        for turn, (hold, amount) in self.queue.items():
            if not turn.done() and hold.fits(amount):
                hold.force(amount)
                turn.set_result(None)


class Hold:
    """What one request holds of a budget. `owner` is the participant, if it is one's."""

    __slots__ = ("_budget", "_shared", "amount", "owner")

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._shared: tuple[object, int] | None = None
        self.amount = 0
        self.owner: Hashable = None

    def __bool__(self) -> bool:
        return self.amount > 0 or self._shared is not None

    @property
    def is_sharing(self) -> bool:
        return self._shared is not None

    def fits(self, amount: int) -> bool:
        """Whether it may hold `amount` in all. A request that is alone may pass either limit."""
        budget = self._budget
        if amount <= self.amount:
            return True
        others = budget.used - self.amount
        own = 0 if self.owner is None else budget.by_owner[self.owner] - self.amount
        within_budget = not others or others + amount <= budget.limit
        within_share = not own or own + amount <= budget.limit // _SHARES
        return within_budget and within_share

    def force(self, amount: int) -> None:
        """Comes to hold `amount` in all, whether or not it fits."""
        budget = self._budget
        change = amount - self.amount
        self.amount = amount
        budget.used += change
        if self.owner is not None:
            _add(budget.by_owner, self.owner, change)
        if change < 0:
            budget.admit_waiting()

    async def take(self, amount: int) -> None:
        """Comes to hold `amount` in all, after a brief wait if need be, or raises `Overloaded`."""
        if self.fits(amount):
            self.force(amount)
            return
        budget = self._budget
        turn = asyncio.get_running_loop().create_future()
        budget.queue[turn] = self, amount
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(turn, budget.queue_s)
        finally:
            del budget.queue[turn]
        if self.amount != amount:
            raise budget.refusal()

    def share(self, thing: object, amount: int, *, forced: bool) -> bool:
        """Holds a reply in place of what it held, if there is room.

        However many requests hold the same `thing`, its `amount` counts once.
        """
        budget = self._budget
        if id(thing) not in budget.readers:
            if not (forced or self.fits(amount)):
                return False
            budget.used += amount
        budget.readers[id(thing)] += 1
        self._shared = thing, amount
        self.force(0)
        return True

    def release(self) -> None:
        budget = self._budget
        if self._shared:
            thing, amount = self._shared
            self._shared = None
            if not _add(budget.readers, id(thing), -1):
                budget.used -= amount
                budget.admit_waiting()
        self.force(0)


def _add(counts: Counter[Any], key: Hashable, change: int) -> int:
    counts[key] += change
    total = counts[key]
    if not total:
        del counts[key]
    return total
