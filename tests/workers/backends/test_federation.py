"""Federation's arithmetic on every backend."""

import functools

import numpy as np
import pytest

from gradwire_workers.federation import pieces
from gradwire_workers.federation.settings import Aggregator
from gradwire_workers.federation.sums import Term


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_sums_have_the_bits_of_plain_float64_arithmetic(backend, dtype):
    rng = np.random.default_rng(0)
    value, base = rng.normal(size=(2, 300_001)).astype(dtype)
    levels, scales = rng.integers(-128, 128, value.size, np.int8), rng.uniform(size=3001).astype(dtype)
    value.flags.writeable = False
    result, given = np.empty(value.size), [value, base, levels, scales]
    with backend.device():
        v, b, q, s = backend.upload(given, [array.dtype for array in given])
        total = backend.xp.zeros(value.size)
        for term in (Term(backend, v, b), Term(backend, v, sign=-1), Term(backend, q, None, 1, s, 100)):
            term.add_to(total, 0.3)
        backend.download([total], [result])
    wide, scaled = value.astype(float), levels * scales.astype(float).repeat(100)[: value.size]
    np.testing.assert_array_equal(result, (wide - base) * 0.3 + wide * -0.3 + scaled * 0.3)


ROWS = np.random.default_rng(0).normal(size=(24, 9001))
ROWS[[3, 8]] += 5  # the two attackers


def mean_in_turn(rows):
    return functools.reduce(np.add, rows) / len(rows)


def krum_order(rows):
    distances = np.sort(((rows[:, None] - rows) ** 2).sum(axis=2))
    return np.argsort(distances[:, 1 : len(rows) - 3].sum(axis=1), kind="stable")


def bulyan():
    left = list(range(24))
    chosen = ROWS[[left.pop(krum_order(ROWS[left])[0]) for _ in range(20)]]
    nearest = np.argsort(abs(chosen - np.median(chosen, 0)), 0)[:16]
    return mean_in_turn(np.sort(np.take_along_axis(chosen, nearest, 0), 0))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"name": "median"}, lambda: np.median(ROWS, 0)),
        ({"name": "trimmed_mean", "trim": 0.1}, lambda: mean_in_turn(np.sort(ROWS, 0)[2:-2])),
        (
            {"name": "krum", "attackers": 2, "keep": 4},
            lambda: mean_in_turn(ROWS[sorted(krum_order(ROWS)[:4])]),
        ),
        ({"name": "bulyan", "attackers": 2}, bulyan),
    ],
    ids=["median", "trimmed_mean", "krum", "bulyan"],
)
# Numba has no loop of its own in these, so it would only repeat NumPy's cases.
@pytest.mark.parametrize("backend", ["numpy", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_robust_aggregates_have_the_bits_of_plain_float64_arithmetic(backend, settings, expected):
    method, result = Aggregator(**settings).method(), np.empty(9001)
    with backend.device():
        arrays = backend.upload(list(ROWS), [ROWS.dtype] * 24)
        chosen = [arrays[i] for i in method.select(backend, [arrays], 24) or range(24)]
        values = method.combine(backend, chosen, [1.0] * len(chosen))
        pieces.fill(backend, result, values, arrays=len(chosen))
    np.testing.assert_array_equal(result, expected())
