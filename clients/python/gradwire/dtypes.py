"""The element types that a tensor may have, by their safetensors codes."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Tensor: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

MOST_DIMENSIONS = 64  # NumPy's own limit

FLOATS: dict[str, DType] = {
    "F64": np.dtype("<f8"),
    "F32": np.dtype("<f4"),
    "F16": np.dtype("<f2"),
    "BF16": np.dtype(ml_dtypes.bfloat16),
}
BY_CODE: dict[str, DType] = {
    **FLOATS,
    **{f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}") for kind in "iu" for size in (8, 4, 2, 1)},
    "BOOL": np.dtype(bool),
}
CODES: dict[DType, str] = {dtype: code for code, dtype in BY_CODE.items()}
BY_NAME: dict[str, DType] = {dtype.name: dtype for dtype in BY_CODE.values()}
_finfo: Any = ml_dtypes.finfo
LARGEST: dict[DType, float] = {dtype: float(_finfo(dtype).max) for dtype in FLOATS.values()}


def is_float(dtype: DType) -> bool:
    return dtype in LARGEST
