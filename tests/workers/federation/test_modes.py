"""FedBuff, FedAsync, elastic averaging, and many writers on /step."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gradwire import errors

ARRIVALS = st.lists(st.tuples(st.integers(0, 3), st.floats(0.1, 9), st.floats(-5, 5)), min_size=3, max_size=9)


@settings(max_examples=15)
@given(ARRIVALS)
def test_fedbuff_follows_its_formula(client, arrivals):
    federation = {"mode": "buffered", "quorum": 2}
    session = client.create("fedbuff", parameters={"w": 1}, federation=federation, if_exists="replace")
    x = 1.0
    version = 0
    waiting = []
    for behind, weight, delta in arrivals:
        stale = min(behind, version)
        session.submit(deltas={"w": delta}, client="a", base_version=version - stale, weight=weight)
        waiting.append((stale, weight, delta))
        if len(waiting) == 2:
            x += sum(w * d / (1 + s) ** 0.5 for s, w, d in waiting) / sum(w for _, w, _ in waiting)
            assert session.history()[-1]["staleness"] == [s for s, _, _ in waiting]
            version = version + 1
            waiting = []
    assert session.parameters()["w"] == pytest.approx(x, abs=1e-12)


@settings(max_examples=15)
@given(ARRIVALS)
def test_fedasync_follows_its_formula(client, arrivals):
    federation = {"mode": "async", "alpha": 0.9, "staleness_exponent": 1}
    model = {"w": 1, "running_var": 1, "n": np.int32(2)}
    session = client.create("fedasync", parameters=model, federation=federation, if_exists="replace")
    x = 1.0
    n = 2
    for version, (behind, _, y) in enumerate(arrivals):
        stale = min(behind, version)
        model = {"w": y, "running_var": y, "n": np.int32(behind)}
        assert (
            session.submit(parameters=model, client="a", base_version=version - stale).version == version + 1
        )
        x = x + 0.9 / (1 + stale) * (y - x)
        n = max(n, behind)
    assert dict(session.parameters()) == pytest.approx({"w": x, "running_var": x, "n": n}, abs=1e-12)


def test_buffered_mode_refuses_what_is_too_stale_or_has_lost_its_base(federate):
    session = federate({"w": 0}, mode="buffered", quorum=1, max_staleness=1)
    session.submit(parameters={"w": 1}, client="a", base_version=0)
    with pytest.raises(errors.Invalid, match="send deltas"):
        session.submit(parameters={"w": 1}, client="a", base_version=0)
    session.submit(deltas={"w": 1}, client="a", base_version=0)
    with pytest.raises(errors.Stale):
        session.submit(deltas={"w": 1}, client="a", base_version=0)


def test_one_client_cannot_fill_a_robust_buffer(federate):
    session = federate({"w": 0}, mode="buffered", quorum=3, aggregator="median")
    session.submit(deltas={"w": 1e9}, client="a", base_version=0)
    with pytest.raises(errors.AlreadyContributed):
        session.submit(deltas={"w": 1e9}, client="a", base_version=0)


def test_elastic_averaging_pulls_both_ways_and_a_repeat_gets_its_own_reply(federate):
    rng = np.random.default_rng(0)
    centre = np.zeros(3)
    session = federate({"w": centre, "running_mean": centre, "n": np.int8(0)}, mode="elastic", alpha=0.25)
    sent = []
    for i, y in enumerate(rng.normal(size=(6, 3))):
        request = {
            "parameters": {"w": y, "running_mean": y, "n": np.int8(i)},
            "client": "ab"[i % 2],
            "key": str(i),
        }
        reply = session.submit(**request)
        pull = 0.25 * (y - centre)
        centre = centre + pull
        np.testing.assert_allclose([reply["w"], reply["running_mean"]], [y - pull] * 2, atol=1e-15)
        sent.append((request, reply))
    for request, first in sent:
        again = session.submit(**request)
        assert again.replayed
        np.testing.assert_equal(dict(again), dict(first))
    result = session.parameters()
    np.testing.assert_allclose([result["w"], result["running_mean"]], [centre] * 2, atol=1e-15)


def test_a_busy_elastic_client_does_not_push_out_a_slow_one_s_reply(federate):
    session = federate({"w": 0}, mode="elastic", alpha=0.5, kept_replies=2)
    session.submit(parameters={"w": 8}, client="slow", key="k")
    for i in range(4):
        session.submit(parameters={"w": i}, client="busy", key=str(i))
    assert session.submit(parameters={"w": 8}, client="slow", key="k")["w"] == 4
    with pytest.raises(errors.Conflict, match="applied as version 2"):
        session.submit(parameters={"w": 0}, client="busy", key="0")
    assert session.parameters().version == 5


def test_downpour_scales_a_stale_step_s_rate(client, name):
    sgd = {"name": "sgd", "lr": 1}
    session = client.create(name, optimizer=sgd, parameters={"w": 0}, max_staleness=2, staleness_exponent=1)
    rates = [session.step({"w": 6}, base_version=0).info["lr"] for _ in range(3)]
    assert rates == pytest.approx([1, 1 / 2, 1 / 3])
    with pytest.raises(errors.Stale):
        session.step({"w": 6}, base_version=0)
    assert session.parameters()["w"] == pytest.approx(-11)
    assert [record.get("staleness", 0) for record in session.history(after=0)] == [0, 1, 2]


STEPS = st.lists(
    st.tuples(st.integers(0, 3), st.none() | st.lists(st.integers(0, 3), max_size=4)), max_size=12
)


@settings(max_examples=30)
@given(STEPS)
def test_adaptive_revision_corrects_for_what_a_step_did_not_see(client, steps):
    session = client.create(
        "revision",
        parameters={"w": np.zeros(4)},
        optimizer={"name": "adaptive_revision", "lr": 0.5},
        clip={"value": 1},
        max_staleness=3,
        if_exists="replace",
    )
    rng = np.random.default_rng(0)
    x = np.zeros(4)
    z = np.ones(4)
    peak = np.ones(4)
    applied = []
    for version, (behind, rows) in enumerate(steps):
        base = max(0, version - behind)
        g = rng.normal(size=4)
        if rows is None:
            session.step({"w": g}, base_version=base)
        else:
            rows = np.unique(np.int64(rows))
            session.step({"w": g[rows]}, rows={"w": rows}, base_version=base)
            g = g * np.isin(range(4), rows)
        g = g.clip(-1, 1)
        unseen = sum(applied[base:], np.zeros(4))
        z = z + g**2 + 2 * g * unseen
        rate_before = 0.5 / np.sqrt(peak)
        peak = np.maximum(peak, z)
        x = x - 0.5 / np.sqrt(peak) * g + (rate_before - 0.5 / np.sqrt(peak)) * unseen
        applied.append(g)
    np.testing.assert_allclose(session.parameters()["w"], x, atol=1e-12)


def test_hogwild_writers_lose_no_sparse_step(client, name):
    session = client.create(name, optimizer={"name": "sgd", "lr": 1}, parameters={"w": np.zeros(8)})
    rows = np.random.default_rng(0).integers(0, 8, (200, 2))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda pair: session.step({"w": [-1, -1]}, rows={"w": pair}), rows))
    assert session.parameters()["w"].tolist() == np.bincount(rows.ravel()).tolist()


def test_a_step_for_a_replaced_session_is_stale_at_the_same_version(client, name):
    def create():
        return client.create(name, optimizer={"name": "sgd"}, parameters={"w": 0}, if_exists="replace")

    old_id = create().status()["id"]
    session = create()
    with pytest.raises(errors.Stale, match="replaced"):
        session.step({"w": 1}, base_version=0, session_id=old_id)
    assert session.step({"w": 1}, base_version=0, session_id=session.status()["id"]).version == 1
