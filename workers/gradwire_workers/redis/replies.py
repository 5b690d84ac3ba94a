"""Reads Redis's replies."""

from collections.abc import Sequence


def pairs(flat: Sequence[bytes]) -> list[tuple[bytes, bytes]]:
    """A hash's fields with their values, or a sorted set's members with their scores."""
    return list(zip(flat[::2], flat[1::2], strict=True))
