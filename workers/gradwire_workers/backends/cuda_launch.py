"""Launches kernels over tables of tensors."""

import ctypes
from collections.abc import Iterable
from typing import Any, Self

import cupy
import numpy as np

from .cuda_source import Source

# Rows are launched once this many elements wait, and twice as many the next time. So a batch of small
# tensors is one launch, and the device works on a large batch while the host packs the rest of it.
_FIRST_WAVE = 1 << 22


class Compiled:
    def __init__(self, source: Source) -> None:
        self.pack, self.span, self.threads = source.row.pack, source.span, source.threads
        self.kernel = cupy.RawKernel(source.code, "run")
        self.kernel.compile()


Row = tuple[Compiled, int, tuple[Any, ...]]  # the kernel, the size, and the fields after it


def pinned(count: int, dtype: Any) -> tuple[np.ndarray, int]:
    """A host array that kernels can read and write, and its address."""
    memory = cupy.cuda.alloc_pinned_memory(max(1, count) * np.dtype(dtype).itemsize)
    return np.frombuffer(memory, dtype, count), memory.ptr


class Launches:
    """A context that keeps the tables of its launches until they have all finished."""

    def __enter__(self) -> Self:
        self._tables: list[object] = []
        return self

    def __exit__(self, *error: object) -> None:
        cupy.cuda.Stream.null.synchronize()

    def launch(self, rows: Iterable[Row]) -> None:
        tables: dict[Compiled, list[Any]] = {}  # the number of blocks, then the packed rows
        waiting, wave = 0, _FIRST_WAVE
        for kernel, size, fields in rows:
            if not size:
                continue
            table = tables.get(kernel) or tables.setdefault(kernel, [0])
            table.append(kernel.pack(table[0], size, *fields))
            table[0] -= -size // kernel.span
            waiting += size
            if waiting >= wave:
                self._flush(tables)
                waiting, wave = 0, 2 * max(wave, waiting)
        self._flush(tables)

    def _flush(self, tables: dict[Compiled, list[Any]]) -> None:
        for compiled, (blocks, *rows) in tables.items():
            data = b"".join(rows)
            host, device = cupy.cuda.alloc_pinned_memory(len(data)), cupy.cuda.alloc(len(data))
            self._tables.append((host, device))
            ctypes.memmove(host.ptr, data, len(data))
            device.copy_from_host_async(host.ptr, len(data))
            compiled.kernel((blocks,), (compiled.threads,), (device.ptr, len(rows)))
        tables.clear()
