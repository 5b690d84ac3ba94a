"""One command held up at a chosen point, while the session moves on without it."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.faults.rig import Rig
from tests.faults.run import leftovers
from tests.support.processes import eventually
from tests.support.topologies import Standalone

ADD_ONE = {"gradients": {"w": [-1]}}


def start_at(http, value, query=""):
    body = {"optimizer": {"name": "sgd", "lr": 1}, "parameters": {"w": [value]}}
    assert http.put(f"/v1/sessions/s{query}", json=body).status_code == 201


def step(http, **headers):
    return http.post("/v1/sessions/s/step", json=ADD_ONE, headers=headers)


def read(http):
    return http.get("/v1/sessions/s/parameters").json()["parameters"]["w"][0]


@pytest.fixture
def redis(tmp_path):
    with Standalone(tmp_path / "redis") as running:
        yield running


@pytest.fixture
def pool():
    with ThreadPoolExecutor() as threads:
        yield threads


def recreate(http):
    assert http.delete("/v1/sessions/s").status_code == 204
    start_at(http, 100)


def test_a_delayed_order_spares_the_next_session_of_its_name(tmp_path, redis, pool):
    with Rig(tmp_path, redis) as rig, rig.apis[0].http() as slow, rig.apis[1].http() as other:
        start_at(slow, 0)
        rig.arm("before_order", "freeze")
        delayed = pool.submit(step, slow)
        frozen = rig.fired("before_order")
        recreate(other)
        frozen.process.send_signal(signal.SIGCONT)
        assert delayed.result().status_code == 409
        assert read(other) == 100


def test_a_commit_in_doubt_spares_the_next_session_of_its_name(tmp_path, redis, pool):
    with Rig(tmp_path, redis, apis=0, servers=2, workers=0) as rig:
        with rig.apis[0].http() as http:
            start_at(http, 0)
        owner = rig.owner("s")
        with owner.http() as slow, next(api for api in rig.apis if api is not owner).http() as other:
            rig.arm("after_pipeline", "freeze disconnect")
            delayed = pool.submit(step, slow)
            assert rig.fired("after_pipeline") is owner
            assert read(other) == 1
            recreate(other)
            owner.process.send_signal(signal.SIGCONT)
            assert delayed.result().status_code == 409
            assert read(slow) == 100


def test_a_resumed_worker_neither_commits_nor_answers_from_its_old_cache(tmp_path, redis, pool):
    with Rig(tmp_path, redis, apis=1) as rig, rig.apis[0].http() as http:
        start_at(http, 0)
        rig.arm("before_commit", "freeze")
        delayed = pool.submit(step, http)
        frozen = rig.fired("before_commit")
        assert delayed.result().json()["parameters"] == {"w": [1]}
        step(http).raise_for_status()

        heir = rig.owner("s")
        frozen.process.send_signal(signal.SIGCONT)
        eventually(lambda: frozen.id in rig.live_workers())
        assert heir.stop() == 0
        assert read(http) == 2
        assert rig.owner("s") is frozen
        assert eventually(lambda: rig.live_workers()[frozen.id]["counts"].get("loads"))
        assert rig.live_workers()[frozen.id]["counts"]["writes"] == 1  # the creation


def test_a_write_that_was_refused_is_not_committed_by_a_resumed_worker(tmp_path, redis, pool):
    """The head has not moved here, so only the ticket can stop it."""
    with Rig(tmp_path, redis, apis=1) as rig, rig.apis[0].http() as http:
        start_at(http, 0)
        rig.arm("before_commit", "freeze")
        delayed = pool.submit(step, http)
        frozen = rig.fired("before_commit")
        redis.ask(redis.nodes[0], "CONFIG", "SET", "maxmemory", 1)
        assert delayed.result().status_code == 507
        redis.ask(redis.nodes[0], "CONFIG", "SET", "maxmemory", 0)

        frozen.process.send_signal(signal.SIGCONT)
        assert frozen.stop() == 0  # which waits for the order that it held
        assert read(http) == 0


@pytest.mark.parametrize("point", ["before_create", "after_create"])
def test_a_crash_during_a_creation_leaves_nothing_behind(tmp_path, redis, point):
    short_lives = {"FAULTS_CONSTANTS": "store.index.ABANDONED_S=2"}
    with Rig(tmp_path, redis, apis=1, env=short_lives) as rig, rig.apis[0].http() as http:
        rig.arm(point, "kill")
        start_at(http, 7)
        assert rig.fired(point).process.wait(60) == -signal.SIGKILL
        assert [found["name"] for found in http.get("/v1/sessions").json()["sessions"]] == ["s"]
        assert http.delete("/v1/sessions/s").status_code == 204
        # A dead worker's mail expires in a minute.
        eventually(lambda: all(key.endswith(":mailbox") for key in leftovers(rig)))
