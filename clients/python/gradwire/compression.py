"""Smaller uploads: deltas as 16-bit floats or blockwise 8-bit integers, with error feedback."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, get_args

import numpy as np

from gradwire import dtypes
from gradwire.dtypes import Tensor
from gradwire.errors import Invalid, NotFinite

type Compression = Literal["float16", "bfloat16", "int8"]

BLOCK_SIZE = 256
_KINDS = get_args(Compression.__value__)


@dataclass
class Compressed:
    """`deltas` and `scales` are for `submit`. `errors` is what they leave out."""

    deltas: dict[str, Tensor] = field(default_factory=dict)
    scales: dict[str, Tensor] = field(default_factory=dict)
    errors: dict[str, Tensor] = field(default_factory=dict)


def require_known(compression: str) -> None:
    if compression not in _KINDS:
        raise Invalid(f"compression is one of {', '.join(_KINDS)}, not {compression!r}")


def compress(
    deltas: Mapping[str, Tensor], to: Compression, errors: Mapping[str, Tensor] | None = None
) -> Compressed:
    """`deltas` plus the `errors` of the last upload that was accepted, so that rounding never adds up."""
    require_known(to)
    result = Compressed()
    errors = dict(errors or {})
    for name, delta in deltas.items():
        wanted = np.asarray(np.asarray(delta, wide(delta)) + errors.get(name, 0))
        if not np.isfinite(wanted).all():
            raise NotFinite(f"deltas {name!r} holds NaN or Inf; values must be finite")
        if to == "int8":
            result.deltas[name], result.scales[name], sent = _quantize(wanted)
        else:
            narrow = dtypes.BY_NAME[to]
            largest = dtypes.LARGEST[narrow]
            sent = np.asarray(wanted.clip(-largest, largest), narrow)
            result.deltas[name] = sent
        errors[name] = wanted - sent.astype(wanted.dtype, copy=False)
    result.errors = errors
    return result


def wide(tensor: Tensor) -> type[np.floating]:
    """The dtype for arithmetic on a tensor: its own, and at least float32."""
    return np.float32 if np.asarray(tensor).itemsize <= 4 else np.float64


def _quantize(tensor: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The integers, each block's scale, and the values that they stand for."""
    blocks = np.pad(tensor.reshape(-1), (0, -tensor.size % BLOCK_SIZE)).reshape(-1, BLOCK_SIZE)
    scales = abs(blocks).max(axis=1, keepdims=True, initial=0) / 127
    # Clipped, since a subnormal scale is too coarse to keep them within range.
    levels = np.rint(blocks / np.where(scales > 0, scales, 1)).clip(-127, 127)

    def shaped(values: Tensor) -> Tensor:
        return values.reshape(-1)[: tensor.size].reshape(tensor.shape)

    return shaped(levels.astype(np.int8)), scales.reshape(-1), shaped(levels * scales)
