"""Gaussian noise from random integers, in arithmetic that has the same bits on every backend."""

from functools import cache
from typing import Any

import numpy as np

from gradwire_workers.backends.kernels import Kernel
from gradwire_workers.rules.stages import Value

# A rational function of y = 1 − tail^(1/16), fitted to the normal quantile within 1e-4. It takes roots
# because logarithms differ between maths libraries. These numbers are part of the stored format.
_NUMERATOR = (20.051159, 204.11146, 69.384468, -177.66158)  # of y, y², ...
_DENOMINATOR = (17.617193, 37.752736, -45.538733)  # likewise, after a 1


def _polynomial(y: Value, coefficients: tuple[float, ...]) -> Value:
    total = coefficients[-1] * y
    for coefficient in reversed(coefficients[:-1]):
        total = (total + coefficient) * y
    return total


def _from_integers(h: Any, k: Value) -> tuple[Value, ...]:
    tail = abs(k + 0.5) * 2.0**-31  # the chance of a larger magnitude
    y = 1 - np.sqrt(np.sqrt(np.sqrt(np.sqrt(tail))))
    size = h.sigma * (_polynomial(y, _NUMERATOR) / (1 + _polynomial(y, _DENOMINATOR)))
    return (np.where(k < 0, -size, size),)


@cache
def kernel(dtype: np.dtype) -> Kernel:
    """Turns an array of uniform signed 32-bit integers, held as floats, into noise of deviation `sigma`."""
    return Kernel(_from_integers, dtype, 1, ("sigma",))
