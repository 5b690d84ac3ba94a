"""Work on arrays piece by piece, so that no temporary is as large as a tensor."""

from collections.abc import Callable

import numpy as np

from gradwire.dtypes import Tensor
from gradwire_workers.backends import Array, Backend
from gradwire_workers.backends.cpu.threads import spread

# What gives the float64 values of a flat tensor, for any part of it.
Values = Callable[[slice], Array]

# With a power of two, the rows of a stacked block would all compete for the same cache lines.
_CPU_ELEMENTS = 63 * 64
_DEVICE_ELEMENTS = 1 << 24


def parts(backend: Backend, start: int, stop: int, arrays: int = 1) -> list[slice]:
    """Cuts a range for work that reads it in so many arrays at once."""
    step = max(1, _DEVICE_ELEMENTS // arrays)
    if backend.xp is np:
        step = min(step, max(1, 8 // arrays) * _CPU_ELEMENTS)
    return [slice(first, min(first + step, stop)) for first in range(start, stop, step)]


def each(backend: Backend, size: int, work: Callable[[slice], object], arrays: int = 1) -> None:
    """Calls `work` on every part of `size` elements, in no set order. Overflow is the caller's to find."""

    def run(_: int, share: slice | None) -> None:
        start, stop, _ = (share or slice(None)).indices(size)
        with np.errstate(all="ignore"):
            for part in parts(backend, start, stop, arrays):
                work(part)

    if backend.xp is np:
        spread(run, [size])
    else:
        run(0, None)


def fill(backend: Backend, out: Tensor, values: Values, factor: float = 1.0, arrays: int = 1) -> None:
    """Writes `values` times `factor` to a contiguous array on the host, rounding once."""
    flat = out.reshape(-1)
    each(backend, out.size, lambda part: backend.download([values(part) * factor], [flat[part]]), arrays)
