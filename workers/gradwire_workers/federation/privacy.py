"""Gaussian noise that has no seed, and the privacy that rounds of it have spent."""

import math
import os
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from gradwire.dtypes import Tensor
from gradwire_workers.federation.settings import Privacy

# The number of rounds that were released at each noise multiplier, which is 0 without privacy.
Spent = Mapping[str, int]


def normal(count: int) -> Tensor:
    """Standard normal values by Box and Muller's method, from the system's cryptographic generator.

    NumPy's generators can be predicted from their output, and a seed is a secret that could be kept too long.
    """
    bits = np.frombuffer(os.urandom(16 * -(-count // 2)), np.uint64).reshape(2, -1)
    uniform = (bits + 0.5) * 2.0**-64
    radius = np.sqrt(-2 * np.log(uniform[0]))
    angle = 2 * np.pi * uniform[1]
    return np.concatenate([radius * np.cos(angle), radius * np.sin(angle)])[:count]


def spend(spent: Spent, privacy: Privacy | None) -> dict[str, int]:
    multiplier = repr(abs(privacy.noise_multiplier) if privacy else 0.0)
    return {**spent, multiplier: spent.get(multiplier, 0) + 1}


def describe(spent: Spent, privacy: Privacy) -> dict[str, Any]:
    """The status's `privacy`. It assumes that a client took part in every round."""
    unnoised = sum(rounds for multiplier, rounds in spent.items() if not float(multiplier))
    epsilon = None
    note = "rounds were released with little or no noise, so nothing bounds epsilon"
    if not spent:
        epsilon = 0.0
    elif not unnoised:
        # Gaussian mechanisms compose into exactly one, whose inverse variance is the sum of theirs.
        multiplier = 1 / math.hypot(*(math.sqrt(n) / float(z) for z, n in spent.items()))
        try:
            epsilon = _epsilon(multiplier, privacy.delta) if multiplier > 1e-6 else None
        except ImportError:
            note = "install gradwire[privacy] on the workers to see epsilon"
    return {
        "epsilon": epsilon,
        **privacy.model_dump(),
        "rounds": sum(spent.values()),
        "unnoised_rounds": unnoised,
        "note": note if epsilon is None else None,
    }


@lru_cache(1024)
def _epsilon(multiplier: float, delta: float) -> float:
    from dp_accounting import get_epsilon_gaussian

    with np.errstate(all="ignore"):  # its search passes through log(0)
        return float(get_epsilon_gaussian(multiplier, delta))
