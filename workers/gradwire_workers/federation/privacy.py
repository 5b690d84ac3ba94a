"""Gaussian noise that has no seed, and its share between a round's sum and its count of clipped clients."""

import math
import os

import numpy as np

from gradwire.dtypes import Tensor
from gradwire_workers.federation.options import LARGEST_CLIP_NORM, AdaptiveClip


def normal(count: int) -> Tensor:
    """Standard normal values by Box and Muller's method, from the system's cryptographic generator.

    NumPy's generators can be predicted from their output, and a seed is a secret that could be kept too long.
    """
    bits = np.frombuffer(os.urandom(16 * -(-count // 2)), np.uint64).reshape(2, -1)
    uniform = (bits + 0.5) * 2.0**-64
    radius = np.sqrt(-2 * np.log(uniform[0]))
    angle = 2 * np.pi * uniform[1]
    return np.concatenate([radius * np.cos(angle), radius * np.sin(angle)])[:count]


def count_noise(adaptive: AdaptiveClip, multiplier: float, clients: float) -> float:
    """The standard deviation of the noise on the count of unclipped clients."""
    return adaptive.count_noise or max(clients / 20, multiplier)


def sum_multiplier(adaptive: AdaptiveClip | None, multiplier: float, clients: float) -> float:
    """The noise on the sum that, with the count's, costs `multiplier` (Andrew et al., Theorem 1)."""
    if adaptive is None:
        return multiplier
    return multiplier / math.sqrt(1 - (multiplier / (2 * count_noise(adaptive, multiplier, clients))) ** 2)


def next_clip_norm(
    adaptive: AdaptiveClip, multiplier: float, clip_norm: float, unclipped: float, came: int, clients: float
) -> float:
    """`clients` is the round's divisor. Each that came counts ±1/2, so that one who is absent counts 0."""
    noise = float(normal(1)[0]) * count_noise(adaptive, multiplier, clients)
    share = (unclipped - came / 2 + noise) / clients + 0.5
    logarithm = math.log(clip_norm) - adaptive.lr * (share - adaptive.quantile)
    bound = math.log(LARGEST_CLIP_NORM)
    return math.exp(min(max(logarithm, -bound), bound))
