"""An update as integers modulo 2^64, and the masks on it.

A vector holds weight × delta for each tensor, in order of name; then the weight; then a 1, by which the
server can tell that every mask has come off.
"""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from gradwire.dtypes import Tensor
from gradwire.errors import Invalid, NotFinite

SCALE = 2.0**33
WEIGHT = -2
COUNT = -1

_LARGEST_SUM = 2.0**30  # Times the scale, this fills a signed integer.
_LEAST_WEIGHT = 1e-3  # Below this, rounding would show in the mean.
_PIECE = 1 << 14  # Elements that stay in the cache while every mask passes over them.


def layout(shapes: Mapping[str, Sequence[int]]) -> tuple[dict[str, slice], int]:
    """Where each tensor lies in the vector, and the vector's length."""
    places = {}
    start = 0
    for name in sorted(shapes):
        places[name] = slice(start, start + math.prod(shapes[name]))
        start = places[name].stop
    return places, start + 2


def encode(
    shapes: Mapping[str, Sequence[int]],
    deltas: Mapping[str, Tensor],
    weight: float,
    members: int,
    clip_norm: float | None = None,
) -> Tensor:
    """A tensor that `deltas` lacks is unchanged. It raises if the sum of `members` such could overflow."""
    limit = _LARGEST_SUM / members
    if not _LEAST_WEIGHT <= weight < limit:
        raise Invalid(
            f"the weight is {weight}, and in a secure round of {members} it is from {_LEAST_WEIGHT} to "
            f"{limit:.3g}; scale all sites' weights alike"
        )
    factor = weight if clip_norm is None else weight * clip_norm / max(_norm(deltas), clip_norm)
    # Rounding towards zero cannot carry a clipped delta past its norm.
    rounded = np.rint if clip_norm is None else np.trunc
    places, size = layout(shapes)
    vector = np.zeros(size, np.int64)
    for name, delta in deltas.items():
        flat = delta.reshape(-1)
        largest = max(float(flat.max(initial=0)), -float(flat.min(initial=0)))
        if not math.isfinite(largest):
            raise NotFinite(f"the change of {name!r} holds NaN or Inf; a secure round takes finite ones only")
        if largest * factor >= limit:
            raise Invalid(
                f"{name!r} changes by {largest:.3g} at weight {weight:.3g}, and among {members} sites "
                f"their product must stay below {limit:.3g}; scale all sites' weights down alike"
            )
        out = vector[places[name]]
        for start in range(0, flat.size, _PIECE):
            piece = slice(start, start + _PIECE)
            out[piece] = rounded(np.multiply(flat[piece], factor * SCALE, dtype=np.float64))
    vector[WEIGHT] = round(weight * SCALE)
    vector[COUNT] = 1
    return vector.view(np.uint64)


def _norm(deltas: Mapping[str, Tensor]) -> float:
    with np.errstate(all="ignore"):
        norm = math.hypot(
            *(np.linalg.norm(delta.astype(np.float64).reshape(-1)) for delta in deltas.values())
        )
    if not math.isfinite(norm):
        raise NotFinite("the update holds NaN or Inf, or is too large to clip")
    return norm


def add_masks(vector: Tensor, masks: Iterable[tuple[bytes, int]]) -> None:
    """Adds or subtracts, by its sign, the stream of each key: AES-256 in counter mode, from 0."""
    streams = [
        (Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor(), np.add if sign > 0 else np.subtract)
        for key, sign in masks
    ]
    zeros = memoryview(bytes(8 * _PIECE))
    written = bytearray(8 * _PIECE + 16)  # The cipher wants room for one more block.
    mask = np.frombuffer(written, "<u8")
    for start in range(0, vector.size, _PIECE):
        piece = vector[start : start + _PIECE]
        for stream, combine in streams:
            stream.update_into(zeros[: piece.nbytes], written)
            combine(piece, mask[: piece.size], out=piece)
