"""One tensor of one contribution, and the running float64 sum that it joins."""

import math
from dataclasses import dataclass

import numpy as np

from gradwire_workers.backends import Array, Backend
from gradwire_workers.federation import pieces


@dataclass(slots=True)
class Term:
    """`sign`·(`value` − `base`), over flat arrays. With `scales`, each block of `value` has a factor."""

    backend: Backend
    value: Array
    base: Array | None = None
    sign: float = 1.0
    scales: Array | None = None
    block_size: int = 1

    def __call__(self, part: slice, factor: float = 1.0) -> Array:
        """A part of it times `factor`, as a new float64 array."""
        result = self.value[part].astype(np.float64)
        if self.base is not None:
            result -= self.base[part]
        if self.scales is not None:
            result *= self._scales(self.scales, part)
        if self.sign * factor != 1:
            result *= self.sign * factor
        return result

    def _scales(self, scales: Array, part: slice) -> Array:
        first, skipped = divmod(part.start, self.block_size)
        spread = scales[first : -(-part.stop // self.block_size)].repeat(self.block_size)
        return spread[skipped : skipped + part.stop - part.start]

    def norm(self) -> float:
        """In pieces of one size on every backend, so that each gives the same bits."""
        step = 1 << 18
        size = self.value.size
        with np.errstate(all="ignore"):
            squares = (
                self.backend.sum_squares([self(slice(start, min(start + step, size)))])[0]
                for start in range(0, size, step)
            )
            return math.sqrt(sum(squares))

    def largest(self) -> float:
        """The largest magnitude of an element."""
        found = [0.0]
        pieces.each(self.backend, self.value.size, lambda part: found.append(float(abs(self(part)).max())))
        return max(found)

    def add_to(self, total: Array, factor: float) -> None:
        def add_scaled(part: slice) -> None:
            self.backend.accumulate(total[part], self(part), None, factor)

        if self.scales is None:
            self.backend.accumulate(total, self.value, self.base, self.sign * factor)
        else:
            pieces.each(self.backend, total.size, add_scaled)

    def store(self, out: Array, factor: float) -> None:
        pieces.each(self.backend, out.size, lambda part: out.__setitem__(part, self(part, factor)))


def shares(weights: list[float]) -> list[float]:
    """Each weight over their sum, which may be past the largest float."""
    largest = max(weights)
    total = math.fsum(weight / largest for weight in weights)
    return [weight / largest / total for weight in weights]
