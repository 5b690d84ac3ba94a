"""However long a run is, what it keeps stays bounded."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import psutil
import pytest

import gradwire
from gradwire_workers.store.session_scripts import HISTORY_RECENT
from tests.support.processes import Server


@pytest.mark.parametrize(("rule", "arrays"), [("adam", 3), ("sgd", 1)])
def test_memory_stays_within_its_bounds(tmp_path, rule, arrays):
    gradient = {"w": np.ones(5_000_000, np.float32)}
    state = arrays * gradient["w"].nbytes
    with Server(tmp_path, "--device", "numba") as server, server.client() as client:
        session = client.create("long", optimizer={"name": rule}, parameters=gradient)
        resident = []
        for _ in range(45):
            session.step(gradient)
            resident.append(psutil.Process(server.process.pid).memory_info().rss)
        assert max(resident) <= 3 * state + 300e6
        assert server.redis().info("memory")["used_memory_peak"] <= 6 * state + 50e6


def test_idle_connections_and_refused_steps_keep_no_body(tmp_path):
    good = {"w": np.ones(5_000_000, np.float32)}
    with Server(tmp_path, "--device", "numpy", "--durability", "memory") as server, ExitStack() as stack:
        clients = [stack.enter_context(server.client()) for _ in range(20)]
        clients[0].create("run", optimizer={"name": "sgd"}, parameters=good)
        for client in clients:
            client.session("run").step(good, minimal=True)
            with pytest.raises(gradwire.NotFinite):
                client.session("run").step({"w": good["w"] * np.nan})
        assert psutil.Process(server.process.pid).memory_info().rss <= 3 * good["w"].nbytes + 300e6


def test_a_crowd_of_writers_causes_no_more_snapshots_than_the_log_needs(tmp_path):
    gradient = {"w": np.ones(2_000_000, np.float32)}
    writes = 60
    with Server(tmp_path, "--device", "numpy", "--durability", "memory") as server, server.client() as client:
        session = client.create("run", optimizer={"name": "adam"}, parameters=gradient)
        with ThreadPoolExecutor(6) as pool:
            list(pool.map(lambda _: session.step(gradient, minimal=True), range(writes)))
        # The log may grow past three times the state, which is nine gradients.
        assert 3 <= client.workers()[0]["counts"]["snapshots"] <= writes // 9


def test_history_is_thinned_and_the_sdks_keys_cost_nothing(tmp_path):
    with Server(tmp_path, "--durability", "memory") as server, server.client() as client:
        session = client.create("long", optimizer={"name": "sgd", "lr": 1}, parameters={"w": 0})
        last = HISTORY_RECENT + 250
        for _ in range(last):
            session.step({"w": 1}, minimal=True)
        assert session.parameters()["w"] == -last
        assert [record["version"] for record in session.history()] == [0, 100, 200, *range(251, last + 1)]
        assert server.redis().hlen("gw:{s:long}:receipts") == 1
