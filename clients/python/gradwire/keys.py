"""Idempotency keys for writes whose caller gave none.

A key is used by one write at a time, with a rising sequence number. The server then needs to remember only
the key's latest write, where a fresh key for each write would cost it memory for every step.
"""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager

_idle: list[tuple[str, int]] = []

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


@contextmanager
def borrow() -> Iterator[tuple[str, int]]:
    """A key and its next sequence number, for one write and all its retries."""
    try:
        key, sequence = _idle.pop()
    except IndexError:
        key = secrets.token_hex(16)
        sequence = 1
    try:
        yield key, sequence
    finally:
        _idle.append((key, sequence + 1))
