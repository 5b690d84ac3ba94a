"""Numba and CUDA give NumPy's bits."""

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from gradwire_workers.backends import select
from gradwire_workers.rules import resolve
from tests.workers.backends.variants import VARIANTS
from tests.workers.rules.trainer import Tensor

NUMPY = select("numpy")
SEEDED = {"derandomize": True, "database": None, "deadline": None, "phases": [Phase.generate]}
SHAPES = st.tuples(st.integers(1, 40), st.integers(1, 300))


def wild(random, shape, dtype, largest):
    """Zeros, subnormals, numbers whose squares are subnormal, and ordinary ones."""
    least = np.log10(np.finfo(dtype).smallest_subnormal)
    exponents = np.where(random.random(shape) < 0.5, random.uniform(least, largest, shape), 0)
    return (random.normal(size=shape) * 10**exponents * (random.random(shape) < 0.9)).astype(dtype)


@pytest.mark.parametrize("variant", [v for v in VARIANTS if v.rule.exact], ids=lambda variant: variant.label)
@settings(max_examples=4, **SEEDED)
@given(seed=st.integers(0, 2**32), shape=SHAPES, lr=st.floats(1e-4, 1))
def test_every_kernel(compiled, variant, seed, shape, lr):
    random = np.random.default_rng(seed)
    start = wild(random, shape, variant.dtype, 1)
    expected, actual = (Tensor(backend, variant.rule, start) for backend in (NUMPY, compiled))
    quiet = 10 ** random.choice([0.0, -20, -40], shape)  # some elements never see a large gradient
    for _ in range(7):
        gradient, noise = (wild(random, shape, variant.dtype, 2) * quiet for _ in range(2))
        assert expected.step(gradient, lr=lr, **variant.options(noise))
        assert actual.step(gradient, lr=lr, **variant.options(noise))
    assert actual.bits == expected.bits


@pytest.mark.parametrize(
    "variant", [v for v in VARIANTS if not v.rule.exact], ids=lambda variant: variant.label
)
def test_the_rules_that_are_not_exact_are_close(compiled, variant):
    # Far from square, some of SOAP's first eigenvectors would be arbitrary, and each library has its own.
    shape = (4, 4) if variant.rule.name == "soap" else (12, 20)
    start, noise, *gradients = np.random.default_rng(0).normal(size=(5, *shape)).astype(variant.dtype)
    expected, actual = (Tensor(backend, variant.rule, start) for backend in (NUMPY, compiled))
    for gradient in gradients:
        assert all(tensor.step(gradient, lr=0.1, **variant.options(noise)) for tensor in (expected, actual))
    np.testing.assert_allclose(actual.values, expected.values, atol=1e-5)


@pytest.mark.parametrize("name", ["adam", "adamax", "lion", "rprop"])
@settings(max_examples=60, **SEEDED)
@given(values=arrays.arrays(np.float32, (3, 2), elements=st.floats(width=32)))
def test_any_floats_give_the_same_verdict_and_bits(compiled, name, values):
    expected, actual = (Tensor(backend, resolve({"name": name}), values[0]) for backend in (NUMPY, compiled))
    for gradient in values[1:]:
        finite = expected.step(gradient)
        assert actual.step(gradient) == finite
        if not finite:
            break
        assert actual.bits == expected.bits


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@settings(max_examples=20, **SEEDED)
@given(seed=st.integers(0, 2**32), sizes=st.lists(st.integers(0, 600) | st.integers(0, 100_000), max_size=5))
def test_sums_of_squares(compiled, dtype, seed, sizes):
    random = np.random.default_rng(seed)
    values = [wild(random, size, dtype, 3) for size in [*sizes, 3 * 8192, 300_001]]
    values.append(np.full(5, np.finfo(np.float32).smallest_subnormal, dtype))
    assert compiled.sum_squares(compiled.upload(values, [dtype] * len(values))) == NUMPY.sum_squares(values)
