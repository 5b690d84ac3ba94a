"""Spreads large arrays over the cores. Numba's own thread pools abort on concurrent use or after a fork."""

import os
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from .backend import BLOCK

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

_PIECE = 16 * BLOCK  # elements that are worth waking a thread for
_SMALL = 2 * BLOCK  # arrays below this would spend their time passing the GIL around
_pool = ThreadPoolExecutor(CORES, "gradwire-compute")


def spread(work: Callable[[int, slice | None], object], sizes: Sequence[int]) -> None:
    """Calls `work(i, part)` until every item is covered. Parts hold whole blocks; None is the whole item."""
    large = sum(size for size in sizes if size >= _SMALL) if sum(sizes) >= 2 * _PIECE else 0
    helpers = min(CORES, large // _PIECE) - 1
    if helpers < 1:
        for i in range(len(sizes)):
            work(i, None)
        return

    step = max(1, large // (4 * CORES * _PIECE)) * _PIECE
    parts = deque(
        (i, slice(start, start + step))
        for i, size in enumerate(sizes)
        if size >= _SMALL
        for start in range(0, size, step)
    )

    def drain() -> None:
        while True:
            try:
                i, part = parts.popleft()
            except IndexError:
                return
            work(i, part)

    futures = [_pool.submit(drain) for _ in range(helpers)]
    try:
        drain()
    finally:
        errors = [future.exception() for future in futures if not future.cancel()]
    for error in filter(None, errors):
        raise error
    for i, size in enumerate(sizes):
        if size < _SMALL:
            work(i, None)
