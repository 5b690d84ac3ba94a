"""The built-in Redis: `kill -9` of the server, of Redis or of both, and the folder that holds the data."""

import subprocess

import numpy as np
import psutil
import pytest

from gradwire_workers.redis import keys
from tests.support.processes import GRADWIRE, Server, environment, eventually, is_alive

SIZE, STEPS = 40_000, 15  # in a small worker, a snapshot is due about every ten steps


def gradient(step):
    return {"w": np.random.default_rng(step).standard_normal(SIZE, np.float32)}


def kill_server(server):
    redis = server.redis_process()
    server.kill()
    server.start()
    eventually(lambda: not is_alive(redis), what="the end of the old Redis")


def kill_redis(server):
    redis = server.redis_process()
    redis.kill()
    eventually(lambda: server.redis_process() not in (None, redis))


def kill_both(server):
    redis = server.redis_process()
    psutil.Process(server.process.pid).suspend()  # or it might start another in between
    redis.kill()
    server.kill()
    server.start()


def test_adam_goes_on_bit_for_bit(tmp_path):
    faults = [kill_server, kill_redis, kill_both]
    with Server(tmp_path, "--memory", "8MB") as server, server.client() as client:
        broken, unbroken = (
            client.create(name, optimizer={"name": "adam", "lr": 0.01}, parameters=gradient(1000))
            for name in ("broken", "unbroken")
        )
        expected = [unbroken.step(gradient(step))["w"].tobytes() for step in range(STEPS * (len(faults) + 1))]
        snapshots = set()
        for step, bits in enumerate(expected):
            if step and step % STEPS == 0:
                snapshots.add(server.redis().hget(keys.session("broken") + keys.HEAD, "trimmed"))
                faults.pop()(server)
                assert broken.step(gradient(step - 1), key=f"step-{step - 1}").replayed
            assert broken.step(gradient(step), key=f"step-{step}")["w"].tobytes() == bits
        assert not faults
        assert len(snapshots - {b"0"}) >= 2


@pytest.mark.parametrize(
    "folder",
    ['it\'s "my" $HOME `data` #1?%41 \\n', "данные 数据/" + "/".join(["long" * 50] * 6)],
    ids=["odd", "long"],
)
def test_any_folder_holds_data_for_one_server_at_a_time(tmp_path, folder):
    with Server(tmp_path / folder) as server, server.client() as client:
        session = client.create("s", optimizer={"name": "sgd", "lr": 1}, parameters={"w": [0]})
        session.step({"w": [-1]})

        arguments = [*GRADWIRE, "serve", "--port", "0", "--data-dir", server.data / ".." / "data"]
        second = subprocess.run(arguments, env=environment(), capture_output=True, text=True, timeout=120)
        assert second.returncode == 1
        assert "another gradwire serve is using" in second.stderr

        session.step({"w": [-1]})
        kill_server(server)
        assert session.parameters()["w"] == [2]
        redis = server.redis_process()
    assert not is_alive(redis)
    assert (server.data / "redis").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    ("flags", "env", "cause"),
    [
        (["--durability", "memory"], {}, "holds durable sessions"),
        (["--durability", "replica"], {}, "needs --redis-url"),
        ([], {"PATH": ""}, "redis-server is not on PATH"),
    ],
)
def test_the_built_in_redis_is_refused_with_the_cause(tmp_path, flags, env, cause):
    (tmp_path / "redis" / "appendonlydir").mkdir(parents=True)
    arguments = [*GRADWIRE, "serve", "--port", "0", "--data-dir", tmp_path, *flags]
    done = subprocess.run(arguments, env=environment(**env), capture_output=True, text=True, timeout=120)
    assert done.returncode == 1
    assert cause in done.stderr
