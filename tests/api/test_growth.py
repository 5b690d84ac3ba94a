"""However long a run is, what it keeps stays bounded."""

import numpy as np
import psutil
import pytest

from gradwire_workers.store.scripts import HISTORY_RECENT
from tests.support.processes import Server


@pytest.mark.parametrize(("rule", "arrays"), [("adam", 3), ("sgd", 1)])
def test_memory_stays_within_its_bounds(tmp_path, rule, arrays):
    gradient = {"w": np.ones(5_000_000, np.float32)}
    state = arrays * gradient["w"].nbytes
    with Server(tmp_path, "--device", "numba") as server, server.client() as client:
        session, resident = client.create("long", optimizer={"name": rule}, parameters=gradient), []
        for _ in range(45):
            session.step(gradient)
            resident.append(psutil.Process(server.process.pid).memory_info().rss)
        assert max(resident) <= 3 * state + 300e6
        assert server.redis().info("memory")["used_memory_peak"] <= 6 * state + 50e6


def test_history_is_thinned_and_the_sdks_keys_cost_nothing(tmp_path):
    with Server(tmp_path, "--durability", "memory") as server, server.client() as client:
        session = client.create("long", optimizer={"name": "sgd", "lr": 1}, parameters={"w": 0})
        last = HISTORY_RECENT + 250
        for _ in range(last):
            session.step({"w": 1}, minimal=True)
        assert session.parameters()["w"] == -last
        assert [record["version"] for record in session.history()] == [0, 100, 200, *range(251, last + 1)]
        assert server.redis().hlen("gw:{s:long}:receipts") == 1
