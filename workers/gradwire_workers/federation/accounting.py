"""The privacy that rounds have spent, by dp-accounting. It takes up to seconds, so results are cached.

A function here raises ImportError on a worker that lacks that package.
"""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from gradwire_workers.federation.options import LARGEST_NOISE

# How many rounds were released, by the `key` of their charge.
Spent = Mapping[str, int]

_LEAST_NOISE = 1e-6
_LEAST_NOISE_FOR_SAMPLING = 0.05  # Below this, ε is in the hundreds however rare the sampling.
_RENYI_ORDERS = [*range(2, 64), 128, 256, 512]
_FINEST_GRID = 1e-4  # dp-accounting's own default
_GRID_POINTS = 200_000
_NOISE_STEP = 1.001  # The noise that is found is at most this factor above the least that would do.


class Charge(NamedTuple):
    """What one round costs. Without privacy, the noise is 0; without secret sampling, the rate is 1."""

    noise_multiplier: float = 0.0
    rate: float = 1.0

    def key(self) -> str:
        noise = repr(abs(self.noise_multiplier))
        return noise if self.rate == 1 else f"{noise}@{self.rate!r}"

    @classmethod
    def of_key(cls, key: str) -> Charge:
        return cls(*map(float, key.split("@")))


def spend(spent: Spent, charge: Charge, rounds: int = 1) -> dict[str, int]:
    return {**spent, charge.key(): spent.get(charge.key(), 0) + rounds}


def most_of(one: Spent, other: Spent) -> dict[str, int]:
    """What covers both of two histories, of which one may be the other's past."""
    return {key: max(one.get(key, 0), other.get(key, 0)) for key in {**one, **other}}


def epsilon_unsampled(spent: Spent, delta: float) -> float:
    """ε against someone who knows each round's clients. It is infinite if a round had no noise."""
    noises = [(Charge.of_key(key).noise_multiplier, rounds) for key, rounds in spent.items()]
    if not noises:
        return 0.0
    if not all(noise for noise, _ in noises):
        return math.inf
    # Gaussian mechanisms compose into exactly one, whose inverse variance is the sum of theirs.
    multiplier = 1 / math.hypot(*(math.sqrt(rounds) / noise for noise, rounds in noises))
    return _of_gaussian(multiplier, delta) if multiplier > _LEAST_NOISE else math.inf


def epsilon(spent: Spent, delta: float) -> float:
    unsampled = epsilon_unsampled(spent, delta)
    charges = {Charge.of_key(key): rounds for key, rounds in spent.items()}
    if all(charge.rate == 1 for charge in charges) or min(charges)[0] < _LEAST_NOISE_FOR_SAMPLING:
        return unsampled
    return min(unsampled, _with_sampling(tuple(sorted(charges.items())), delta))


def least_noise(spent: Spent, rate: float, rounds: int, max_epsilon: float, delta: float) -> float | None:
    """The noise multiplier at which `rounds` more just fit the budget, or None if none does."""
    return _least_noise(tuple(sorted(spent.items())), rate, rounds, max_epsilon, delta)


@lru_cache(256)
def _least_noise(
    spent: tuple[tuple[str, int], ...], rate: float, rounds: int, max_epsilon: float, delta: float
) -> float | None:
    def fits(power: int) -> bool:
        return epsilon(spend(dict(spent), Charge(_NOISE_STEP**power, rate), rounds), delta) <= max_epsilon

    high = int(math.log(LARGEST_NOISE, _NOISE_STEP))
    low = int(math.log(1e-3, _NOISE_STEP))
    if not fits(high):
        return None
    while high - low > 1:
        middle = (low + high) // 2
        if fits(middle):
            high = middle
        else:
            low = middle
    return float(_NOISE_STEP**high)


@lru_cache(4096)
def _of_gaussian(multiplier: float, delta: float) -> float:
    from dp_accounting import get_epsilon_gaussian

    with np.errstate(all="ignore"):  # Its search passes through log(0).
        return float(get_epsilon_gaussian(multiplier, delta))


@lru_cache(4096)
def _with_sampling(charges: tuple[tuple[Charge, int], ...], delta: float) -> float:
    """The smaller of two upper bounds. The quick one, by Rényi divergence, also sizes the other's grid."""
    import dp_accounting

    renyi = dp_accounting.rdp.RdpAccountant(_RENYI_ORDERS)
    for charge, rounds in charges:
        gaussian = dp_accounting.GaussianDpEvent(charge.noise_multiplier)
        renyi.compose(dp_accounting.PoissonSampledDpEvent(charge.rate, gaussian), rounds)
    quick = float(renyi.get_epsilon(delta))
    least = min(charge.noise_multiplier for charge, _ in charges)
    widest_loss = quick + 10 / least + 1 / least**2
    # A power of two times the finest, so that one round's distribution is found in the cache next time.
    grid = _FINEST_GRID * 2 ** max(0, math.ceil(math.log2(widest_loss / _GRID_POINTS / _FINEST_GRID)))
    with np.errstate(all="ignore"):
        first, *others = [_losses(charge, grid).self_compose(rounds) for charge, rounds in charges]
        for other in others:
            first = first.compose(other)
        return min(quick, float(first.get_epsilon_for_delta(delta)))


@lru_cache(16)
def _losses(charge: Charge, grid: float) -> Any:
    """One round's privacy loss distribution, rounded towards more loss."""
    from dp_accounting.pld import privacy_loss_distribution

    return privacy_loss_distribution.from_gaussian_mechanism(
        charge.noise_multiplier, sampling_prob=charge.rate, value_discretization_interval=grid
    )
