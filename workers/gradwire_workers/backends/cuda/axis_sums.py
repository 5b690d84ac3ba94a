"""Sums along an axis of many arrays, in one launch for each dtype."""

import math
import struct
from collections.abc import Sequence

import cupy
import numpy as np

from gradwire_workers.backends.cuda.launch import Compiled, Launches
from gradwire_workers.backends.cuda.source import axis_sum_source
from gradwire_workers.backends.update import Array

_BLOCK_ELEMENTS = 4096
_LEAST_COLUMNS = 8  # With fewer, a block would use only part of each 32 bytes that it reads.


class AxisSums:
    def __init__(self) -> None:
        self._compiled: dict[np.dtype, Compiled] = {}

    def __call__(self, wanted: Sequence[tuple[Array, int]]) -> list[Array]:
        outs = [cupy.ndarray((*a.shape[:axis], 1, *a.shape[axis + 1 :]), a.dtype) for a, axis in wanted]
        for dtype in {out.dtype for out in outs}:
            self._run(
                dtype, [(*job, out) for job, out in zip(wanted, outs, strict=True) if out.dtype == dtype]
            )
        return outs

    def _run(self, dtype: np.dtype, jobs: Sequence[tuple[Array, int, Array]]) -> None:
        if dtype not in self._compiled:
            self._compiled[dtype] = Compiled(axis_sum_source(dtype.name))
        scratch = cupy.ndarray(sum(array.size // 2 for array, _, _ in jobs) + 1, dtype)
        free = scratch.data.ptr
        blocks = []
        addresses: list[int] = []
        scalars = []
        for array, axis, out in jobs:
            length = array.shape[axis]
            stride = math.prod(array.shape[axis + 1 :])
            width = max(_BLOCK_ELEMENTS // length, 1 if stride == 1 else _LEAST_COLUMNS)
            blocks.append(-(-out.size // width))
            addresses += array.data.ptr, free
            scalars.append(struct.pack("4d", length, stride, out.size, width))
            free += array.size // 2 * dtype.itemsize
        outs = [out.data.ptr for _, _, out in jobs]
        with Launches() as launches:
            launches.launch(self._compiled[dtype], blocks, outs, addresses, b"".join(scalars))
