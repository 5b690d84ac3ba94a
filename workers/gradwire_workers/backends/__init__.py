"""Where the arithmetic runs: NumPy, Numba or CUDA, with the same bits on each."""

from .backend import Backend
from .selection import select
from .update import Array, Update

__all__ = ["Array", "Backend", "Update", "select"]
