"""Runs Python's cycle collector by the clock, rather than in the middle of a step of many tensors."""

import gc
from itertools import count

_FULL_EVERY = 240

_turns = count(1)


def take_over() -> None:
    """Call it once the process is set up. It exempts all that exists by then, and makes collections rare."""
    gc.freeze()
    gc.set_threshold(200_000)


def collect() -> None:
    """Call it a few times a second, since a cycle may hold a large body."""
    gc.collect(1 if next(_turns) % _FULL_EVERY else 2)
