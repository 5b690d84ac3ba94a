"""Means, robust aggregates, buffers and narrow uploads, against plain NumPy, SciPy and exact fractions."""

from fractions import Fraction

import numpy as np
import pytest
import scipy.spatial
import scipy.stats
from hypothesis import given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16

from gradwire.compression import compress

SHAPES = {"matrix": (70, 1001), "scalar": (), "empty": (0, 3)}


def draw(rng, dtype=np.float64):
    return {name: np.asarray(rng.normal(size=shape), dtype) for name, shape in SHAPES.items()}


def flat(tensors):
    return np.concatenate([np.ravel(tensors[name]) for name in SHAPES]).astype(float)


@settings(max_examples=40)
@given(st.lists(st.tuples(st.floats(5e-324, 1.7e308), st.floats(-1e6, 1e6)), min_size=1, max_size=5))
def test_the_mean_is_right_for_weights_of_any_size(client, pairs):
    federation = {"quorum": len(pairs)}
    session = client.create("any-weights", parameters={"w": 0}, federation=federation, if_exists="replace")
    for i, (weight, value) in enumerate(pairs):
        session.submit(
            deltas={"w": value}, client=str(i), base_version=0, weight=weight, metrics={"m": value}
        )
    exact = sum(Fraction(w) * Fraction(v) for w, v in pairs) / sum(Fraction(w) for w, _ in pairs)
    assert session.parameters()["w"] == pytest.approx(float(exact), abs=1e-8)
    assert session.history()[-1]["metrics"]["m"] == pytest.approx(float(exact), abs=1e-8)


def test_the_sum_is_float64_for_a_float32_model(federate):
    session = federate({"w": np.float32([0])}, quorum=3)
    for i, value in enumerate([1e9, 3, -1e9]):
        session.submit(deltas={"w": np.float32([value])}, client=str(i), base_version=0)
    assert session.parameters()["w"].tolist() == [1]


def test_the_three_kinds_agree_on_a_tensor_that_threads_share(federate):
    x, a, b, c = np.random.default_rng(0).normal(size=(4, 600_001)).astype(np.float32)
    session = federate({"w": x}, quorum=3)
    session.submit(parameters={"w": x + a}, client="a", base_version=0, weight=1)
    session.submit(deltas={"w": b}, client="b", base_version=0, weight=2)
    session.submit(gradients={"w": -c}, client="c", base_version=0, weight=5)
    result = session.parameters()["w"]
    assert result.dtype == np.float32
    np.testing.assert_allclose(result, x + np.average([a, b, c], 0, [1, 2, 5]), atol=1e-6)


def krum_order(rows, attackers):
    distances = np.sort(scipy.spatial.distance.cdist(rows, rows, "sqeuclidean"))
    return np.argsort(distances[:, 1 : max(2, len(rows) - attackers - 1)].sum(1), kind="stable")


def multi_krum(rows, weights, keep):
    best = krum_order(rows, 2)[:keep]
    return np.average(rows[best], 0, weights[best])


def bulyan(rows, _):
    left = list(range(len(rows)))
    chosen = rows[[left.pop(krum_order(rows[left], 2)[0]) for _ in range(len(rows) - 4)]]
    nearest = np.argsort(abs(chosen - np.median(chosen, 0)), 0)[: len(chosen) - 4]
    return np.take_along_axis(chosen, nearest, 0).mean(0)


@pytest.mark.parametrize("clients", [13, 14])
@pytest.mark.parametrize(
    ("aggregator", "expected"),
    [
        ({"name": "median"}, lambda rows, _: np.median(rows, 0)),
        ({"name": "trimmed_mean", "trim": 0.16}, lambda rows, _: scipy.stats.trim_mean(rows, 0.16)),
        ({"name": "trimmed_mean", "trim": 0.3}, lambda rows, _: scipy.stats.trim_mean(rows, 0.3)),
        ({"name": "krum", "attackers": 2}, lambda rows, weights: multi_krum(rows, weights, 1)),
        ({"name": "krum", "attackers": 2, "keep": 5}, lambda rows, weights: multi_krum(rows, weights, 5)),
        ({"name": "bulyan", "attackers": 2}, bulyan),
    ],
)
def test_robust_aggregators_with_two_attackers(federate, aggregator, expected, clients):
    rng = np.random.default_rng(clients)
    base = draw(rng)
    weights = rng.uniform(1, 9, clients)
    deltas = [draw(rng) for _ in range(clients)]
    for bad, size in ((3, 1e200), (8, -40)):
        deltas[bad] = {name: delta * size for name, delta in deltas[bad].items()}
    session = federate(base, quorum=clients, aggregator=aggregator)
    for i in rng.permutation(clients):
        session.submit(deltas=deltas[i], client=f"{i:02}", base_version=0, weight=weights[i])
    moved = flat(session.parameters()) - flat(base)
    np.testing.assert_allclose(moved, expected(np.array([*map(flat, deltas)]), weights), atol=1e-12)
    if "attackers" in aggregator:
        assert not {"03", "08"} & set(session.history()[-1]["selected"])


@pytest.mark.parametrize(
    ("aggregator", "expected"), [("mean", (np.float32(0.002), 2**60 + 1, True)), ("median", (0, 5, False))]
)
def test_buffers_bypass_the_optimizer_and_keep_their_dtypes(federate, aggregator, expected):
    def model(w, var, count, seen):
        return {
            "w": np.float32(w),
            "bn.running_var": np.float32(var),
            "n": np.int64(count),
            "seen": np.bool_(seen),
        }

    session = federate(model(0, 0.01, 9, False), {"name": "fedadam"}, quorum=3, aggregator=aggregator)
    for i, (var, count) in enumerate([(0, 2**60 + 1), (0.006, 4), (0, 5)]):
        session.submit(parameters=model(1, var, count, i == 1), client=str(i), base_version=0)
    result = session.parameters()
    assert (result["bn.running_var"], result["n"], result["seen"]) == expected
    assert [tensor.dtype.name for tensor in result.values()] == ["float32", "float32", "int64", "bool"]


@pytest.mark.parametrize(
    ("stored", "read", "sent"),
    [
        (np.float32, "bfloat16", bfloat16),
        (np.float32, "float16", np.float16),
        (np.float64, "float32", np.float32),
        (bfloat16, None, bfloat16),
        (bfloat16, None, np.float32),
        (bfloat16, "float32", np.float32),
    ],
)
def test_rounding_is_not_mistaken_for_learning(federate, stored, read, sent):
    rng = np.random.default_rng(0)
    session = federate(draw(rng, stored), quorum=1)
    session.submit(deltas=draw(rng), client="a", base_version=0)  # so that no master is a narrow float
    before = session.parameters(dtype="float64")
    echo = {name: tensor.astype(sent) for name, tensor in session.parameters(dtype=read).items()}
    assert session.submit(parameters=echo, client="a", base_version=1).version == 2
    np.testing.assert_equal(dict(session.parameters(dtype="float64")), dict(before))


@pytest.mark.parametrize("federation", [{}, {"aggregator": "median"}])
@pytest.mark.parametrize("block_size", [1, 100, 256, 65536])
def test_int8_deltas_are_scaled_block_by_block(federate, block_size, federation):
    rng = np.random.default_rng(0)
    levels = rng.integers(-128, 128, (70, 1001), np.int8)
    scales = rng.uniform(size=-(-levels.size // block_size)).astype(np.float32)
    session = federate({"w": np.zeros(levels.shape)}, quorum=1, **federation)
    session.submit(
        deltas={"w": levels}, scales={"w": scales}, block_size=block_size, client="a", base_version=0
    )
    expected = levels.ravel() * scales.astype(float)[np.arange(levels.size) // block_size]
    np.testing.assert_array_equal(session.parameters()["w"].ravel(), expected)


@pytest.mark.parametrize(("to", "share"), [("float16", 0.5), ("bfloat16", 0.5), ("int8", 0.26)])
def test_error_feedback_keeps_rounding_from_adding_up(federate, to, share):
    # Beside the 1, each small element rounds the same way every time: in int8, to zero.
    delta = {"w": np.float32([1, *np.random.default_rng(0).uniform(1e-3, 3e-3, 1023)])}
    small = compress(delta, to)
    assert sum(t.nbytes for t in (*small.deltas.values(), *small.scales.values())) <= share * 4096
    session = federate({"w": np.zeros(1024)}, quorum=1)
    for round in session.rounds("a", until_version=30, compression=to):
        round.parameters["w"] += delta["w"]
        assert round.submit(round.parameters)
    one_rounding = {"float16": 2**-20, "bfloat16": 2**-17, "int8": 1 / 254}[to]
    np.testing.assert_allclose(
        session.parameters()["w"], 30 * delta["w"].astype(float), 0, 1.01 * one_rounding
    )
