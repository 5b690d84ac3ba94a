"""Sums, what tensors share, caution and averaging, on every backend."""

from statistics import NormalDist

import numpy as np
import pytest

from gradwire_workers.backends import select
from gradwire_workers.rules import catalog, resolve
from tests.workers.rules.trainer import Tensor, fetch, put

NUMPY = select("numpy")
F32 = np.dtype(np.float32)
PRODIGY = resolve({"name": "prodigy", "d0": 0.01})
WITH_MOMENTUM = [entry["name"] for entry in catalog() if "cautious" in entry["schema"]["properties"]]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, F32)


def train(backend, sessions, steps=4):
    """Steps Prodigy sessions in shared launches. Each is a list of sizes, which also seed its gradients."""
    tensors = [[Tensor(backend, PRODIGY, normal(size)) for size in sizes] for sizes in sessions]
    for _ in range(steps):
        updates = []
        for number, own in enumerate(tensors):
            for tensor in own:
                updates.append(tensor.update(normal(tensor.parameter.size, seed=tensor.parameter.size)))
                updates[-1].step = number
        assert all(backend.run(updates))
    return tensors


def test_sums_over_many_blocks_and_threads_have_numpys_bits(compiled):
    sizes = [300_001, 8192, 127, 1]
    (actual,), (expected,) = (train(backend, [sizes]) for backend in (compiled, NUMPY))
    assert expected[0].state["estimate"][1] > 0.01
    assert [tensor.bits for tensor in actual] == [tensor.bits for tensor in expected]


def test_sessions_in_one_launch_share_nothing_and_the_order_of_tensors_changes_no_bit(backend):
    first, _ = train(backend, [[5, 700, 31], [900]])
    (alone,) = train(backend, [[31, 700, 5]])
    assert [tensor.bits for tensor in first] == [tensor.bits for tensor in reversed(alone)]


def test_a_tensor_that_joins_late_takes_the_estimate_of_the_others(backend):
    ((early,),) = train(backend, [[50]], steps=6)
    late = Tensor(backend, PRODIGY.changed({"cautious": True}), np.zeros(1, F32))
    d = early.state["estimate"][1]
    assert d > 0.02
    assert all(backend.run([late.update([1]), early.update(normal(50, seed=50))]))
    assert late.values == pytest.approx(-d * 0.1 / np.sqrt(0.001), rel=1e-5)
    assert late.state["estimate"].tolist() == early.state["estimate"].tolist()


def test_prodigy_waits_out_zero_gradients_and_refuses_an_estimate_beyond_its_dtype(backend):
    tensor = Tensor(backend, PRODIGY.changed({"d_coef": 1e300}), np.ones(2, F32))
    assert tensor.step([0, 0]) and tensor.values.tolist() == [1, 1]
    assert tensor.step([1, 1])
    assert not tensor.step([1, 1])


def test_soap_takes_zero_gradients_and_refuses_one_whose_square_overflows(backend):
    rule = resolve({"name": "soap", "precondition_frequency": 1, "weight_decay": 0})
    tensor = Tensor(backend, rule, np.ones((3, 2), F32))
    assert all(tensor.step(np.zeros((3, 2))) for _ in range(3)) and (tensor.values == 1).all()
    assert not Tensor(backend, rule, np.ones((3, 2), F32)).step(np.full((3, 2), 1e30))


@pytest.mark.parametrize("name", WITH_MOMENTUM)
def test_caution_masks_and_rescales_the_step_that_the_rule_would_take(name):
    rule = resolve({"name": name, "weight_decay": 0})
    plain = Tensor(NUMPY, rule, normal(6, 5).astype(float))
    for seed in (1, 1, 1):
        assert plain.step(normal(6, 5, seed=seed))
    cautious = Tensor(NUMPY, rule.changed({"cautious": True}), plain.values)
    cautious.slots, cautious.progress = plain.state, plain.progress
    before = plain.values
    g = normal(6, 5, seed=2) * (np.arange(5) > 0)
    assert plain.step(g) and cautious.step(g)
    step = before - plain.values
    mask = step * g > 0
    assert 0 < mask.mean() < 1
    np.testing.assert_allclose(before - cautious.values, step * mask / mask.mean(), rtol=1e-6, atol=1e-14)
    assert cautious.bits[1:] == plain.bits[1:]


def test_caution_counts_a_step_too_small_to_show_and_bounds_its_gain(backend):
    rule = resolve({"name": "sgd", "lr": 1, "cautious": True})
    tensor = Tensor(backend, rule, np.ones(4, F32))
    assert tensor.step([1, 1e-30, 0, 0])
    assert tensor.values.tolist() == [1 - 2, 1, 1, 1]
    tensor = Tensor(backend, rule, np.zeros(4000, F32))
    assert tensor.step(np.arange(4000) == 0)
    assert tensor.values[0] == -1000


def test_caution_judges_by_the_gradient_with_its_noise_and_coupled_decay(backend):
    rule = resolve({"name": "sgd", "lr": 1, "weight_decay": 1, "cautious": True})
    tensor = Tensor(backend, rule, np.array([4, 0], F32))
    assert tensor.step([-1, -1], noise=[0, 3])
    assert tensor.values.tolist() == [4 - 3, 0 - 2]


@pytest.mark.parametrize(
    ("settings", "rows"),
    [
        ({"name": "adam"}, None),
        ({"name": "adam"}, np.array([1, 4])),
        ({"name": "lamb"}, None),
        ({"name": "soap"}, None),
    ],
)
def test_the_average_follows_every_row_and_changes_nothing_else(backend, settings, rows):
    rule = resolve(settings | {"lr": 0.1})
    tensor, plain = (Tensor(backend, rule, normal(5, 5)) for _ in range(2))
    average = backend.full((5, 5), 3, F32)
    expected = np.full((5, 5), 3, F32)
    for seed in (1, 2, 3):
        g = normal(5 if rows is None else 2, 5, seed=seed)
        assert tensor.step(g, rows=rows, average=average, average_share=0.3) and plain.step(g, rows=rows)
        expected += F32.type(0.3) * (plain.values - expected)
    assert tensor.bits == plain.bits
    assert np.array_equal(fetch(backend, [average])[0], expected)


def by_halves(values):
    while half := len(values) // 2:
        folded = [values[i] + values[i + half] for i in range(half)]
        if len(values) % 2:
            folded[0] += values[-1]
        values = folded
    return values[0]


def test_sums_along_every_axis_go_by_halves(backend):
    shapes = [(1, 1), (1, 9), (7, 1), (3, 4100), (4099, 11), (5, 3, 6, 7), (700, 2, 3)]
    arrays = [normal(*shape).astype(dtype) for shape in shapes for dtype in (np.float32, np.float64)]
    wanted = [(array, axis) for array in arrays for axis in range(array.ndim)]
    with backend.device():
        sums = fetch(backend, backend.axis_sums([(put(backend, array), axis) for array, axis in wanted]))
    for (array, axis), actual in zip(wanted, sums, strict=True):
        expected = np.expand_dims(np.apply_along_axis(by_halves, axis, array), axis)
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_matrices_that_are_stacked_move_as_they_would_alone(backend):
    shapes = [(6, 4), (4, 6), (6, 4), (6, 4), (6, 4)]
    rules = [resolve({"name": "muon", "lr": 1, "ns_steps": steps}) for steps in (5, 5, 5, 2, 5)]

    def tensors():
        return [Tensor(backend, rule, np.zeros(shape)) for rule, shape in zip(rules, shapes, strict=True)]

    gradients = [normal(*shape, seed=i) for i, shape in enumerate(shapes)]
    together = tensors()
    assert all(backend.run([tensor.update(g) for tensor, g in zip(together, gradients, strict=True)]))
    for tensor, alone, gradient in zip(together, tensors(), gradients, strict=True):
        assert alone.step(gradient)
        np.testing.assert_allclose(tensor.values, alone.values, atol=1e-12)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_sums_of_squares_within_one_array_are_those_of_its_parts(backend, dtype):
    sizes = (5, 0, 8192, 1, 20_000, 16_384, 0)
    whole = normal(sum(sizes)).astype(dtype)
    parts = np.split(whole, np.cumsum(sizes)[:-1])
    sums = backend.sum_squares_within(put(backend, whole), sizes)
    assert sums == NUMPY.sum_squares(parts)
    assert sums == pytest.approx([np.square(part, dtype=float).sum() for part in parts], rel=1e-12)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_uniform_integers_become_the_quantiles_of_a_normal_distribution(backend, dtype):
    sizes = np.unique(np.r_[np.geomspace(1, 2**31, 5000), np.linspace(1, 2**31, 5000)].astype(np.int64)) - 1
    integers = np.r_[sizes, -sizes - 1]
    noise = put(backend, integers.astype(dtype))
    reference = integers.astype(dtype)
    assert backend.make_gaussian([noise], 3) and NUMPY.make_gaussian([reference], 3)
    quantiles = -3 * np.array([NormalDist().inv_cdf((size + 0.5) / 2**32) for size in sizes])
    np.testing.assert_allclose(reference, np.r_[quantiles, -quantiles], rtol=0, atol=3e-4)
    assert fetch(backend, [noise])[0].tobytes() == reference.tobytes()
