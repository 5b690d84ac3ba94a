"""A master as clients saw it, in a narrower dtype."""

import numpy as np

from gradwire.dtypes import DType
from gradwire_workers.backends import Array, Backend


def rounded_to(backend: Backend, master: Array, dtype: DType) -> Array:
    """`master` rounded to `dtype`, and widened again."""
    rounded = np.empty(master.shape, dtype)
    backend.download([master], [rounded])
    return backend.upload([rounded], [master.dtype])[0]


def keep_master_where_unchanged(backend: Backend, master: Array, posted: Array, dtypes: list[DType]) -> Array:
    """`posted`, but with the master's element wherever it is only that, rounded to one of `dtypes`."""
    result = posted
    for dtype in dtypes:
        # JSON prints a narrow float as the shortest decimal of its float32, which float64 reads differently.
        result = backend.xp.where(
            _single(posted, dtype) == rounded_to(backend, master, dtype), master, result
        )
    return result


def _single(posted: Array, narrow: DType) -> Array:
    with np.errstate(over="ignore"):
        return posted.astype(np.float32, copy=False) if narrow.itemsize < 4 else posted
