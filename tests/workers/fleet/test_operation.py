"""A fleet as its operator meets it: workers that come and go, draining, metrics and logs."""

import json
import signal
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from gradwire_workers.dispatch import mailbox, roster
from gradwire_workers.redis import keys
from tests.faults.forked import Worker
from tests.faults.rig import Rig
from tests.support.processes import eventually

SGD = {"optimizer": {"name": "sgd", "lr": 1}, "parameters": {"w": [0]}}
ADD_ONE = {"gradients": {"w": [-1]}}


def snapshot_position(rig, name):
    return int(rig.head(name, "trimmed"))


def test_with_no_worker_the_answer_is_503_until_one_joins(tmp_path, redis):
    with Rig(tmp_path, redis, apis=1, workers=0) as rig, rig.apis[0].http() as http:
        for refusal in (http.put("/v1/sessions/s", json=SGD), http.get("/readyz")):
            assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "1")
            assert "gradwire worker" in refusal.json()["detail"]
        assert http.get("/healthz").status_code == 200
        assert http.get("/v1/workers").json() == {"workers": []}
        with Worker(tmp_path / "late.log", redis.url, "--device", "numpy", "--memory", "1.5 GB") as worker:
            eventually(lambda: http.get("/readyz").status_code == 200)
            (listed,) = http.get("/v1/workers").json()["workers"]
            assert (listed["id"], listed["device"], listed["memory_bytes"]) == (worker.id, "numpy", 1.5e9)
            assert http.put("/v1/sessions/s", json=SGD).status_code == 201
        assert http.get("/readyz").status_code == 503


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM], ids=lambda how: how.name)
def test_sessions_are_spread_and_outlive_their_worker(tmp_path, redis, how):
    with Rig(tmp_path, redis) as rig, rig.apis[0].http() as first, rig.apis[1].http() as second:
        names = [f"s{i}" for i in range(12)]
        for name in names:
            first.put(f"/v1/sessions/{name}", json=SGD).raise_for_status()
            second.post(f"/v1/sessions/{name}/step", json=ADD_ONE).raise_for_status()
        owners = Counter(map(rig.owner, names))
        assert min(owners[worker] for worker in rig.workers) >= 3

        gone, left = rig.workers
        its_sessions = [name for name in names if rig.owner(name) is gone]
        gone.process.send_signal(how)
        for name in names:  # one request each, with no key and no retry
            assert first.post(f"/v1/sessions/{name}/step", json=ADD_ONE).json()["parameters"] == {"w": [2]}
        if how == signal.SIGTERM:
            assert gone.process.wait(60) == 0
            assert min(snapshot_position(rig, name) for name in its_sessions) >= 2
        else:
            assert {*map(rig.owner, names)} == {left}
        eventually(lambda: list(rig.live_workers()) == [left.id])


def test_a_silent_worker_is_replaced_within_five_seconds():
    """Its last beat ages, the service's next beat sees that, and the waiting order looks again."""
    assert roster.DEAD_S + roster.BEAT_S + mailbox.RESEND_S < 5


def test_sigterm_finishes_requests_wakes_waits_and_writes_snapshots(tmp_path, redis):
    with Rig(tmp_path, redis, apis=0, servers=1, workers=0) as rig, ThreadPoolExecutor() as pool:
        (server,) = rig.apis
        with server.http() as http:
            for name in ("stepped", "awaited"):
                http.put(f"/v1/sessions/{name}", json=SGD).raise_for_status()
            body = json.dumps(ADD_ONE).encode()
            head = (
                f"POST /v1/sessions/stepped/step HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
            )
            with socket.create_connection(("127.0.0.1", server.port), 60) as upload:
                upload.sendall(f"{head}\r\nExpect: 100-continue\r\n\r\n".encode())
                assert b" 100 " in upload.recv(100)
                with redis.client(redis.nodes[0]).monitor() as monitor:
                    wait = pool.submit(http.get, "/v1/sessions/awaited/parameters?after=0&wait=300")
                    next(
                        seen
                        for seen in monitor.listen()
                        if seen["command"].endswith("awaited}:head id version turn")
                    )

                server.process.terminate()
                assert wait.result().status_code == 204
                upload.sendall(body)
                assert b" 200 " in upload.recv(100)
        assert server.process.wait(60) == 0
        assert [snapshot_position(rig, name) for name in ("stepped", "awaited")] == [2, 1]
        assert not any(key.endswith(keys.LOG) for key in redis.all_keys())


def test_metrics_count_and_logs_keep_secrets(tmp_path, redis):
    secret = "key-that-must-stay-secret"
    number = 0.318309886
    options = {"flags": ["--log-level", "debug"], "env": {"GRADWIRE_API_KEY": secret}}
    with Rig(tmp_path, redis, apis=1, workers=1, **options) as rig, rig.apis[0].client() as client:
        session = client.create("watched", optimizer={"name": "sgd"}, parameters={"w": np.zeros(1000)})
        for key in ("first-private-key", "second-private-key", "second-private-key"):
            session.step({"w": np.full(1000, number)}, key=key)

        def samples():
            with rig.apis[0].http(headers={"Authorization": f"Bearer {secret}"}) as http:
                families = text_string_to_metric_families(http.get("/metrics").text)
            found = {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}
            return found.get(("gradwire_repeats_total", worker)) and found

        worker = rig.workers[0].id
        found = eventually(samples)
        assert all(name.startswith("gradwire_") for name, *_ in found)
        assert found["gradwire_requests_total", "step", "200"] == 3
        assert found["gradwire_request_seconds_count", "step"] == 3
        exact = {"writes_total": 3, "repeats_total": 1, "batch_size": 1, "queue_depth": 0, "loads_total": 0}
        assert {name: found[f"gradwire_{name}", worker] for name in exact} == exact
        assert found["gradwire_resident_bytes", worker] > 8000
        for stage in ("decide", "update", "commit"):
            assert found["gradwire_stage_seconds_total", stage, worker] > 0

        output = rig.output()
    lines = [json.loads(line) for line in output.splitlines() if not line.startswith(("gradwire ", "  "))]
    assert sum(line.get("route") == "step" and line["session"] == "watched" for line in lines) == 3
    assert not any(text in output for text in (secret, "private-key", str(number)[:7]))
