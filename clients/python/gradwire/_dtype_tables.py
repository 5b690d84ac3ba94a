"""The tables that `gradwire.dtypes` gives out."""

from typing import Any

import ml_dtypes
import numpy as np

from gradwire.dtypes import DType

FLOATS: dict[str, DType] = {
    "F64": np.dtype("<f8"),
    "F32": np.dtype("<f4"),
    "F16": np.dtype("<f2"),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E4M3FNUZ": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E5M2FNUZ": np.dtype(ml_dtypes.float8_e5m2fnuz),
}
# These are stored and sent, and never computed with. As in torch, an element of F4 is a byte with two values.
OPAQUE: dict[str, DType] = {
    "C64": np.dtype("<c8"),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
    "F4": np.dtype([("float4_e2m1fn_x2", "u1")]),
}
BY_CODE: dict[str, DType] = {
    **FLOATS,
    **{f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}") for kind in "iu" for size in (8, 4, 2, 1)},
    "BOOL": np.dtype(bool),
    **OPAQUE,
}
CODES: dict[DType, str] = {dtype: code for code, dtype in BY_CODE.items()}
NAMES: dict[DType, str] = {dtype: dtype.names[0] if dtype.names else dtype.name for dtype in CODES}
BY_NAME: dict[str, DType] = {name: dtype for dtype, name in NAMES.items()}
_finfo: Any = ml_dtypes.finfo
LARGEST: dict[DType, float] = {dtype: float(_finfo(dtype).max) for dtype in FLOATS.values()}


def is_float(dtype: DType) -> bool:
    return dtype in LARGEST
