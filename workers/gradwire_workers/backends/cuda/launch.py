"""Launches kernels over tables of tensors."""

import ctypes
import struct
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any, Self

import cupy
import numpy as np

from gradwire_workers.backends.cuda.source import Source

_FEW_BLOCKS = 16  # these read their table from the host sooner than it could be copied


class Compiled:
    def __init__(self, source: Source) -> None:
        self.span = source.span
        self.threads = source.threads
        self.kernel = cupy.RawKernel(source.code, "run")
        self.kernel.compile()


def pinned(count: int, dtype: Any) -> tuple[np.ndarray, int]:
    """A host array that kernels can read and write, and its address."""
    memory = cupy.cuda.alloc_pinned_memory(count * np.dtype(dtype).itemsize)
    return np.frombuffer(memory, dtype, count), memory.ptr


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
        outs: Iterable[int],
        addresses: Sequence[int],
        scalars: bytes = b"",
    ) -> None:
        """Takes the table by columns, since a loop over rows would take longer than the kernel."""
        span = compiled.span
        firsts = [0, *accumulate([-(-size // span) for size in sizes])]  # Each tensor's first block.
        blocks = firsts.pop()
        if not blocks:
            return
        data = (
            struct.pack(f"{3 * len(sizes) + len(addresses)}Q", *firsts, *sizes, *outs, *addresses) + scalars
        )
        host = cupy.cuda.alloc_pinned_memory(len(data))
        ctypes.memmove(host.ptr, data, len(data))
        table = host
        if blocks > _FEW_BLOCKS:
            table = cupy.cuda.alloc(len(data))
            table.copy_from_host_async(host.ptr, len(data))
        self._tables.append((host, table))
        compiled.kernel((blocks,), (compiled.threads,), (table.ptr, len(sizes)))
