"""Launches kernels over tables of tensors."""

import ctypes
import struct
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any, Self

import cupy
import numpy as np

from gradwire_workers.backends.cuda_source import Source

_FEW_BLOCKS = 16  # these read their table from the host sooner than it could be copied


class Compiled:
    def __init__(self, source: Source) -> None:
        self.span, self.threads = source.span, source.threads
        self.kernel = cupy.RawKernel(source.code, "run")
        self.kernel.compile()


def pinned(count: int, dtype: Any) -> tuple[np.ndarray, int]:
    """A host array that kernels can read and write, and its address."""
    memory = cupy.cuda.alloc_pinned_memory(count * np.dtype(dtype).itemsize)
    return np.frombuffer(memory, dtype, count), memory.ptr


def _words(numbers: Sequence[int]) -> bytes:
    return struct.Struct(f"{len(numbers)}Q").pack(*numbers)


@lru_cache(64)
def _geometry(sizes: tuple[int, ...], span: int) -> tuple[int, bytes]:
    """The number of blocks, and the table's first two columns, which are the same at each step of a model."""
    *firsts, blocks = 0, *accumulate(-(-size // span) for size in sizes)
    return blocks, _words([*firsts, *sizes])


class Launches:
    """A context that keeps the tables of its launches until they have all finished."""

    def __enter__(self) -> Self:
        self._tables: list[object] = []
        return self

    def __exit__(self, *error: object) -> None:
        cupy.cuda.Stream.null.synchronize()

    def launch(
        self,
        compiled: Compiled,
        sizes: Sequence[int],
        out: int,
        places: Sequence[int],
        addresses: Sequence[int],
        scalars: bytes = b"",
    ) -> None:
        """Takes the table by columns, since a loop over rows would take longer than the kernel.

        Each row's results go to its place in the array at address `out`.
        """
        blocks, geometry = _geometry(tuple(sizes), compiled.span)
        if not blocks:
            return
        data = b"".join((geometry, _words(places), _words(addresses), scalars))
        table = host = cupy.cuda.alloc_pinned_memory(len(data))
        ctypes.memmove(host.ptr, data, len(data))
        if blocks > _FEW_BLOCKS:
            table = cupy.cuda.alloc(len(data))
            table.copy_from_host_async(host.ptr, len(data))
        self._tables.append((host, table))
        compiled.kernel((blocks,), (compiled.threads,), (table.ptr, len(sizes), out))
