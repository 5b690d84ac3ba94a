"""Large byte buffers that are reused once nothing refers to them: fresh memory costs page faults."""

import time
import weakref
from collections import deque
from contextlib import suppress

import numpy as np

from gradwire.dtypes import Tensor

PAGE_BYTES = 4096

_SMALLEST_BYTES = 1 << 17
_SPARE_BYTES = 64 << 20
_IDLE_S = 10.0

# Finalizers run on any thread, even inside `allocate`, so this relies on deque's atomic methods, not a lock.
_idle: deque[tuple[float, Tensor]] = deque()


def allocate(size: int) -> Tensor:
    """An uninitialized uint8 array. Its memory is reused only after it and all its views are gone.

    A large one starts on a page, so that a disk can read and write it directly.
    """
    if size < _SMALLEST_BYTES:
        return np.empty(size, np.uint8)
    block = _take(size)
    # Through a memoryview, so that views keep this array alive rather than the block under it.
    buffer = np.frombuffer(block.data[:size], np.uint8)
    weakref.finalize(buffer, _give_back, block).atexit = False
    return buffer


def trim() -> None:
    """Frees the buffers that have lain idle for long, and those past twice the largest's size."""
    with suppress(IndexError):
        while _idle:
            sizes = [block.size for _, block in tuple(_idle)] or [0]
            if time.monotonic() - _idle[0][0] < _IDLE_S and sum(sizes) <= 2 * max(sizes) + _SPARE_BYTES:
                return
            _idle.popleft()


def _take(size: int) -> Tensor:
    with suppress(IndexError):
        for _ in range(len(_idle)):
            since, block = _idle.pop()
            if size <= block.size <= size * 1.25:
                return block
            _idle.appendleft((since, block))
    # A little extra, since the next message's header may be longer.
    memory = np.empty(size + 2 * PAGE_BYTES, np.uint8)
    start = -memory.ctypes.data % PAGE_BYTES
    return memory[start : start + size + PAGE_BYTES]


def _give_back(block: Tensor) -> None:
    _idle.append((time.monotonic(), block))
    trim()
