"""Shamir's secret sharing. Secrets and shares are big-endian numbers, and the shares are at x = 1, 2, ..."""

import math
import secrets
from collections.abc import Mapping
from functools import lru_cache

from gradwire.secure.limits import SECRET_BYTES, SHARE_BYTES

PRIME = 2**256 + 297  # the first above every secret


def split(secret: bytes, count: int, threshold: int) -> list[bytes]:
    """Any `threshold` of the shares give the secret, and fewer tell nothing of it."""
    highest_first = [secrets.randbelow(PRIME) for _ in range(threshold - 1)] + [int.from_bytes(secret)]
    shares = []
    for x in range(1, count + 1):
        y = 0
        for coefficient in highest_first:
            y = y * x + coefficient
        shares.append((y % PRIME).to_bytes(SHARE_BYTES))
    return shares


def combine(shares: Mapping[int, bytes]) -> bytes:
    """The secret from shares by their x. Bad shares give a wrong one, so the caller must check it."""
    weighted = zip(_weights(tuple(shares)), shares.values(), strict=True)
    value = sum(weight * int.from_bytes(share) for weight, share in weighted) % PRIME
    return value.to_bytes(SHARE_BYTES)[-SECRET_BYTES:]


@lru_cache(8)
def _weights(xs: tuple[int, ...]) -> list[int]:
    """Lagrange's polynomials at 0."""
    weights = []
    for x in xs:
        others = [other for other in xs if other != x]
        weights.append(math.prod(others) * pow(math.prod(other - x for other in others), -1, PRIME) % PRIME)
    return weights
