"""What every backend promises."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from ml_dtypes import bfloat16
from msgspec.structs import replace

from gradwire_workers.backends import select
from gradwire_workers.rules import resolve
from tests.workers.rules.trainer import Tensor, fetch, put

SGD = resolve({"name": "sgd", "lr": 1})
ADAM = resolve({"name": "adam", "lr": 0.1})
LAMB = resolve({"name": "lamb", "lr": 0.1})
F32 = np.dtype(np.float32)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, F32)


def test_the_wrappers_order(backend):
    rule = resolve({"name": "sgd", "lr": 1, "maximize": True, "weight_decay": 0.25})
    tensor = Tensor(backend, rule, np.array([4, 8, 4], F32))
    assert tensor.step([10, -1, -10], clip_value=2, scale=0.5, noise=[3, 3, 3])
    assert tensor.values.tolist() == [4 + (1 + 3) - 1, 8 + (-0.5 + 3) - 2, 4 + (-1 + 3) - 1]


def test_a_scale_of_zero_is_not_no_scale(backend):
    tensor = Tensor(backend, SGD, np.ones(1, F32))
    assert tensor.step([5], scale=0.0)
    assert tensor.values == 1


def test_a_batch_gives_each_update_its_own_result_and_verdict(backend):
    rules = [ADAM, ADAM.changed({"lr": 0.5, "betas": (0.5, 0.6)}), SGD, LAMB, resolve({"name": "adafactor"})]
    shapes = [(), (0,), (3, 0), (1,), (37, 3), (4097,), (140_001, 2)]
    cases = [(rule, normal(*shape), normal(*shape, seed=1)) for shape in shapes for rule in rules]
    bad = {20, 23, 32}
    for i in bad:
        cases[i][2].flat[-1] = np.inf
    together = [Tensor(backend, rule, start) for rule, start, _ in cases]
    updates = [tensor.update(case[2]) for tensor, case in zip(together, cases, strict=True)]
    assert backend.run(updates) == [i not in bad for i in range(len(cases))]
    assert backend.ready(updates)
    for i, (rule, start, gradient) in enumerate(cases):
        alone = Tensor(select("numpy"), rule, start)
        assert i in bad or (alone.step(gradient) and together[i].bits == alone.bits)


def test_nothing_to_do(backend):
    assert backend.run([]) == backend.sum_squares([]) == backend.upload([], []) == []
    backend.download([], [])


def test_large_tensors_are_updated_once_everywhere(backend):
    sizes = [5_000_003, 10, 300_000, 20_000]
    tensors = [Tensor(backend, SGD, np.zeros(size, F32)) for size in sizes]
    assert all(backend.run([tensor.update(np.arange(tensor.parameter.size)) for tensor in tensors]))
    for tensor, size in zip(tensors, sizes, strict=True):
        assert np.array_equal(tensor.values, -np.arange(size))


def test_state_that_overflows_is_not_finite_though_the_parameter_is(backend):
    assert not Tensor(backend, ADAM, np.ones(2, F32)).step([1, 1e30])


@pytest.mark.parametrize("rule", [SGD, LAMB], ids=["sgd", "lamb"])
def test_the_limit_is_on_the_parameter(backend, rule):
    assert not Tensor(backend, rule, np.array([65504], F32)).step([-100], limit=65504)
    assert Tensor(backend, rule, np.array([65504], F32)).step([1e4], limit=65504)


def test_a_limit_beyond_the_dtype_lets_no_infinity_pass(backend):
    assert not Tensor(backend, SGD, np.array([3e38], F32)).step([-3e38], limit=1e300)


def test_subnormals_are_not_stored(backend):
    tensor = Tensor(backend, ADAM, np.ones(1, F32))
    assert tensor.step([1e-19])
    assert tensor.state["exp_avg"] > 0 and tensor.state["exp_avg_sq"] == 0


def test_centered_rmsprop_survives_a_constant_gradient(backend):
    rule = resolve({"name": "rmsprop", "centered": True, "alpha": 0.9, "lr": 1e-9})
    tensor = Tensor(backend, rule, np.zeros(50, F32))
    assert all(tensor.step(np.linspace(1, 3, 50)) for _ in range(400))
    assert (tensor.state["square_avg"] < tensor.state["grad_avg"] ** 2).any()  # the root of this would be NaN


def test_adafactor_survives_rows_and_columns_without_gradient(backend):
    tensor = Tensor(backend, resolve({"name": "adafactor", "preset": "keras"}), np.ones((2, 2), F32))
    assert tensor.step([[1, 0], [0, 0]])
    assert (tensor.values == 1).tolist() == [[False, True], [True, True]]


def test_sparse_rows_move_as_a_dense_tensor_of_them_would(backend):
    start, rows = normal(9, 3), np.array([0, 4, 8])
    table, dense = Tensor(backend, ADAM, start), Tensor(backend, ADAM, start[rows])
    for seed in (1, 2):
        assert table.step(normal(3, 3, seed=seed), rows=rows, noise=normal(3, 3))
        assert dense.step(normal(3, 3, seed=seed), noise=normal(3, 3))
    assert table.step(np.empty((0, 3)), rows=rows[:0])
    start[rows], state = dense.values, np.zeros_like(start)
    state[rows] = dense.state["exp_avg_sq"]
    assert np.array_equal(table.values, start) and np.array_equal(table.state["exp_avg_sq"], state)


def test_a_view_that_starts_anywhere(backend):
    whole = put(backend, np.zeros(1001, F32))
    update = replace(Tensor(backend, SGD, np.zeros(999, F32)).update(np.ones(999)), parameter=whole[1:-1])
    assert backend.run([update]) == [True]
    assert fetch(backend, [whole[1:]])[0].tolist() == [-1] * 999 + [0]


def test_threads_do_not_disturb_each_other(backend):
    def train(seed):
        tensor = Tensor(backend, ADAM, normal(300_000, seed=seed))
        assert all(tensor.step(normal(300_000, seed=seed + 1)) for _ in range(3))
        return tensor.bits, backend.sum_squares([tensor.parameter])

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(train, range(4))) == list(map(train, range(4)))


def test_sum_squares(backend):
    values = [
        normal(300_001),
        normal(),
        normal(0, 2),
        np.full(4, 1e30, F32),
        normal(50, 3).astype(np.float64),
    ]
    expected = [math.fsum(float(x) ** 2 for x in array.flat) for array in values]
    assert backend.sum_squares([put(backend, array) for array in values]) == pytest.approx(
        expected, rel=1e-14
    )


def test_sum_squares_passes_nan_and_infinity_on(backend):
    values = [np.append(normal(9000), F32.type(last)) for last in (np.nan, -np.inf, 0)]
    nan, infinite, finite = backend.sum_squares([put(backend, array) for array in values])
    assert math.isnan(nan) and infinite == math.inf and math.isfinite(finite)


def test_full(backend):
    filled = [backend.full((2,), 0.1, F32), backend.full((), 0, np.float64), backend.full((1,), 1e300, F32)]
    assert [array.tolist() for array in fetch(backend, filled)] == [[float(F32.type(0.1))] * 2, 0, [math.inf]]


def test_upload_takes_any_source(backend):
    unaligned = np.frombuffer(b"\0" + normal(5).tobytes(), F32, offset=1)
    sources = [unaligned, normal(4, 3).T, normal(), normal(0, 2), normal(3).astype(">f4"), np.arange(3)]
    sources += [np.array([True, False, True]), np.array(2**62 + 1), np.arange(5, dtype=np.int8)]
    sources += [np.frombuffer(b"\0" + normal(5).astype(np.float16).tobytes(), np.float16, offset=1)]
    dtypes = [F32, F32, np.float64, F32, F32, F32, np.bool_, np.int64, np.int8, F32]
    uploaded = backend.upload(sources, list(map(np.dtype, dtypes)))
    for source, dtype, array in zip(sources, dtypes, fetch(backend, uploaded), strict=True):
        np.testing.assert_array_equal(array, np.asarray(source).astype(dtype), strict=True)
    assert all(array.flags.c_contiguous for array in uploaded)


def test_transfers_larger_than_any_buffer(backend):
    sources = [np.arange(size, dtype=np.int32) for size in (3, 13_000_001, *range(200))]
    uploaded = backend.upload(sources, [np.dtype(np.int32)] * len(sources))
    assert all(map(np.array_equal, fetch(backend, uploaded), sources, strict=True))


def test_a_read_only_gradient_is_not_copied_on_the_cpu(backend):
    gradient = np.frombuffer(normal(2, 2).tobytes(), F32).reshape(2, 2)
    (shared,), (own,) = backend.upload([gradient], [F32]), backend.upload([gradient.copy()], [F32])
    assert (shared is gradient) == (backend.xp is np)
    update = Tensor(backend, SGD, gradient).update(gradient)
    assert backend.run([replace(update, parameter=own, gradient=shared)]) == [True]
    assert not fetch(backend, [own])[0].any() and gradient.all()


def same(actual, expected):
    with np.errstate(invalid="ignore"):
        nan = np.isnan(expected)
        return np.array_equal(np.isnan(actual), nan) and actual[~nan].tobytes() == expected[~nan].tobytes()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("narrow", [np.float16, bfloat16])
def test_sixteen_bit_casts_at_every_value_and_tie(backend, narrow):
    every = np.arange(2**16, dtype=np.uint16).view(narrow)
    with np.errstate(all="ignore"):
        wide = every.astype(F32)
        ties = np.append((wide[:-1].astype(np.float64) + wide[1:]) / 2, [65520, -65520, 1e-45]).astype(F32)
        anything = np.random.default_rng(0).integers(2**32, size=300_000, dtype=np.uint32).view(F32)
        values = np.concatenate(
            [wide, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), anything]
        )
        expected = values.astype(narrow)
    assert same(fetch(backend, backend.upload([every], [F32]))[0], wide)
    out = np.empty_like(expected)
    backend.download([put(backend, values)], [out])
    assert same(out, expected)


def test_download_refuses_an_out_that_it_could_not_fill(backend):
    for out in (np.empty(3, F32), np.empty(8)[::2]):
        with pytest.raises(ValueError, match="contiguous and hold 4"):
            backend.download([put(backend, normal(4))], [out])
