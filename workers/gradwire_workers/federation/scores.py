"""The metrics that sites report, and their mean."""

import math
import statistics
from collections.abc import Iterable
from typing import Literal, Protocol

import msgspec

from gradwire_workers.federation.sums import shares


class Score(msgspec.Struct, frozen=True, array_like=True, gc=False):
    client: str
    weight: float | None
    metrics: dict[str, float | None]
    staleness: int | None = None


class Scores(msgspec.Struct, frozen=True, array_like=True):
    """One site's evaluation of a version, or what all those who made that version said of their training."""

    version: int
    kind: Literal["evaluation", "training"]
    time: float
    sites: list[Score]


class _Reporter(Protocol):
    @property
    def weight(self) -> float | None: ...

    @property
    def metrics(self) -> dict[str, float | None]: ...


def combined(reporters: Iterable[_Reporter], robustly: bool = False) -> dict[str, float | None]:
    """Each metric's weighted mean, or its median, over those who reported a finite value."""
    values: dict[str, list[float]] = {}
    weights: dict[str, list[float]] = {}
    result: dict[str, float | None] = {}
    for reporter in reporters:
        for name, value in reporter.metrics.items():
            result[name] = None
            if value is not None:
                values.setdefault(name, []).append(value)
                weights.setdefault(name, []).append(reporter.weight or 1.0)
    for name, reported in values.items():
        if robustly:
            middle = [statistics.median_low(reported), statistics.median_high(reported)]
            result[name] = _weighted_mean(middle, [1.0, 1.0])
        else:
            result[name] = _weighted_mean(reported, weights[name])
    return result


def _weighted_mean(values: list[float], weights: list[float]) -> float:
    # Halved and bounded, since rounding can carry a mean of the largest floats past them.
    half = math.fsum(share * value / 2 for share, value in zip(shares(weights), values, strict=True))
    return min(max(2 * half, min(values)), max(values))
