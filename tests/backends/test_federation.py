"""Federation's arithmetic on every backend."""

import numpy as np
import pytest

from gradwire_workers.backends import select
from gradwire_workers.federation import pieces, robust
from gradwire_workers.federation.settings import Aggregator
from gradwire_workers.federation.sums import Term

NUMPY = select("numpy")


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


@pytest.mark.parametrize(
    "settings",
    [
        {"name": "median"},
        {"name": "trimmed_mean", "trim": 0.1},
        {"name": "krum", "attackers": 2, "keep": 3},
        {"name": "bulyan", "attackers": 2},
    ],
    ids=lambda settings: settings["name"],
)
def test_robust_aggregates_have_numpy_s_bits(compiled, settings):
    rows, results = list(np.random.default_rng(0).normal(size=(24, 9001))), np.empty((2, 9001))
    aggregator = Aggregator(**settings)
    for backend, out in zip((NUMPY, compiled), results, strict=True):
        with backend.device():
            arrays = backend.upload(rows, [row.dtype for row in rows])
            chosen = [arrays[i] for i in robust.select(backend, aggregator, [arrays], len(arrays))]
            values = robust.combine(backend, aggregator, chosen, [1.0] * len(chosen))
            pieces.fill(backend, out, values, arrays=len(chosen))
    np.testing.assert_array_equal(*results)
