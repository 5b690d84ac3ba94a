"""Moves arrays between the host and the device through a fixed ring of pinned buffers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import cycle
from queue import SimpleQueue

import cupy
import numpy as np

from gradwire_workers.backends.backend import Backend
from gradwire_workers.backends.cpu.numpy_backend import flat_view
from gradwire_workers.backends.cuda.launch import Compiled, Launches, pinned
from gradwire_workers.backends.cuda.source import copy_source
from gradwire_workers.backends.update import Array

BUFFER_BYTES = 16 << 20
_CONCURRENT_TRANSFERS = 2


class _Buffer:
    """Pinned memory, and the pieces of arrays that it is carrying."""

    def __init__(self) -> None:
        memory, self.address = pinned(BUFFER_BYTES, np.uint8)
        self.memory = cache(memory.view)  # as each dtype
        self.copied = cupy.cuda.Event(disable_timing=True)
        self.clear()

    def clear(self) -> None:
        self.used = 0
        self.host: list[np.ndarray] = []
        self.staged: list[np.ndarray] = []
        self.sizes: list[int] = []  # in bytes
        self.here: list[int] = []  # addresses in this buffer
        self.there: list[int] = []  # addresses on the device

    def take(self, host: np.ndarray, device: Array, start: int) -> int:
        """Takes on as many elements from `start` as fit, and says how many."""
        dtype = device.dtype
        used = self.used
        width = dtype.itemsize
        if count := min(host.size - start, (BUFFER_BYTES - used) // width):
            self.host.append(host[start : start + count])
            self.staged.append(self.memory(dtype)[used // width : used // width + count])
            self.sizes.append(count * width)
            self.here.append(self.address + used)
            self.there.append(device.data.ptr + start * width)
            self.used = used + -(-count * width // 16) * 16
        return count


def _loads(
    buffers: Sequence[_Buffer], hosts: Sequence[np.ndarray], devices: Sequence[Array]
) -> Iterator[_Buffer]:
    """Shares the arrays out over the buffers, in turn."""
    turns = cycle(buffers)
    buffer = next(turns)
    for host, device in zip(hosts, devices, strict=True):
        start = buffer.take(host, device, 0)
        while start < host.size:
            yield buffer
            buffer = next(turns)
            buffer.clear()
            start += buffer.take(host, device, start)
    yield buffer


class Transfers:
    """The host casts into or out of one buffer while a kernel moves all the pieces in the other."""

    def __init__(self, host: Backend) -> None:
        self._host = host
        self._copy = Compiled(copy_source())
        self._ring: SimpleQueue[tuple[_Buffer, _Buffer]] = SimpleQueue()
        for _ in range(_CONCURRENT_TRANSFERS):
            self._ring.put((_Buffer(), _Buffer()))

    @contextmanager
    def _buffers(self) -> Iterator[tuple[_Buffer, _Buffer]]:
        pair = self._ring.get()
        try:
            yield pair
        finally:
            for buffer in pair:
                buffer.clear()
            self._ring.put(pair)

    def upload(self, arrays: Sequence[np.ndarray], outs: Sequence[Array]) -> None:
        with self._buffers() as buffers, Launches() as launches:
            for buffer in _loads(buffers, [array.ravel() for array in arrays], outs):
                buffer.copied.synchronize()
                self._host.download(buffer.host, buffer.staged)
                launches.launch(self._copy, buffer.sizes, buffer.there, buffer.here)
                buffer.copied.record()

    def download(self, arrays: Sequence[Array], outs: Sequence[np.ndarray]) -> None:
        hosts = [flat_view(out, array) for array, out in zip(arrays, outs, strict=True)]
        with self._buffers() as buffers, Launches() as launches:
            previous = None
            for buffer in _loads(buffers, hosts, arrays):
                launches.launch(self._copy, buffer.sizes, buffer.here, buffer.there)
                buffer.copied.record()
                self._empty(previous)
                previous = buffer
            self._empty(previous)

    def _empty(self, buffer: _Buffer | None) -> None:
        if buffer is not None:
            buffer.copied.synchronize()
            self._host.download(buffer.staged, buffer.host)
