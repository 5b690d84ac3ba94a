"""Where the arithmetic runs: NumPy, Numba or CUDA, with the same bits on each."""

from gradwire_workers.backends.backend import Backend
from gradwire_workers.backends.selection import select
from gradwire_workers.backends.update import Array, Update

__all__ = ["Array", "Backend", "Update", "select"]
