"""Spreads large arrays over the cores. Numba's own thread pools abort on concurrent use or after a fork."""

import math
import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from functools import cache
from queue import SimpleQueue

from gradwire_workers.backends.backend import BLOCK

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

_PIECE = 16 * BLOCK  # the fewest elements that a thread takes at once
SMALL = 2 * BLOCK  # threads would spend their time on arrays below this passing the GIL around


@cache
def _thread_inbox() -> SimpleQueue[Callable[[], None]]:
    """The threads' inbox. An executor's futures would cost as much as the work on a million elements."""
    tasks: SimpleQueue[Callable[[], None]] = SimpleQueue()

    def serve() -> None:
        while True:
            tasks.get()()

    for _ in range(CORES - 1):
        threading.Thread(target=serve, name="gradwire-compute", daemon=True).start()
    return tasks


def spread(work: Callable[[int, slice | None], object], sizes: Sequence[int]) -> None:
    """Calls `work(i, part)` until every item is covered. Parts hold whole blocks; None is the whole item."""
    large = sum(size for size in sizes if size >= SMALL) if sum(sizes) >= 2 * _PIECE else 0
    # Waking n threads takes n times as long and leaves each 1/n of the work, so the best n is a square root.
    threads = min(CORES, math.isqrt(2 * large // _PIECE))
    if threads < 2:
        for i in range(len(sizes)):
            work(i, None)
        return

    # More parts even out the threads' loads, but each passes the GIL around once more.
    shares = threads * min(4, 1 + large // (8 * threads * _PIECE))
    step = -(-large // (shares * BLOCK)) * BLOCK
    parts = deque(
        (i, slice(start, start + step))
        for i, size in enumerate(sizes)
        if size >= SMALL
        for start in range(0, size, step)
    )
    count = len(parts)
    outcomes: SimpleQueue[Exception | None] = SimpleQueue()

    def drain() -> None:
        while True:
            try:
                i, part = parts.popleft()
            except IndexError:
                return
            try:
                work(i, part)
            except Exception as error:
                outcomes.put(error)
            else:
                outcomes.put(None)

    # The caller works too, so threads that are busy elsewhere delay nothing.
    for _ in range(threads - 1):
        _thread_inbox().put(drain)
    drain()
    for error in filter(None, [outcomes.get() for _ in range(count)]):
        raise error
    for i, size in enumerate(sizes):
        if size < SMALL:
            work(i, None)
