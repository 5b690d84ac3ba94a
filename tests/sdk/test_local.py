import asyncio
import os
import signal
import subprocess
import sys

import httpx
import psutil
import pytest

import gradwire
from tests.support.processes import environment, eventually, free_port, is_alive


def alive(processes):
    return [*filter(is_alive, processes)]


def script(text, folder):
    """Runs Python in `folder`, which also gets its temporary files."""
    return subprocess.Popen(
        [sys.executable, "-P", "-c", text],
        cwd=folder,
        env=environment(TMPDIR=str(folder)),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def test_is_private_works_in_a_running_loop_and_leaves_nothing(monkeypatch, tmp_path):
    monkeypatch.setenv("GRADWIRE_REDIS_URL", f"redis://127.0.0.1:{free_port()}")
    monkeypatch.setenv("GRADWIRE_API_KEY", "the-key-of-another-server")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "redis.py").write_text("raise SystemExit('the user has a file of this name')")
    before = set(psutil.Process().children(recursive=True))

    async def cell():
        with gradwire.local(device="numpy") as client:
            session = client.create("run", optimizer={"name": "sgd", "lr": 0.5}, parameters={"w": [1, 2]})
            assert session.step({"w": [2, -2]})["w"].tolist() == [0, 3]
            assert client.workers()[0]["device"] == "numpy"
            async with gradwire.AsyncClient(client.url, api_key=client.api_key) as other:
                assert (await other.session("run").status())["version"] == 1
            assert httpx.get(f"{client.url}/v1/sessions", trust_env=False).status_code == 401
            with gradwire.Client(client.url) as stranger, pytest.raises(gradwire.Unauthorized):
                stranger.sessions()
            started = set(psutil.Process().children(recursive=True)) - before
            assert not any(client.api_key in " ".join(process.cmdline()) for process in started)
            assert client.log_file.exists()
            return client, started

    client, started = asyncio.run(cell())
    assert len(started) > 1  # the server and its Redis
    assert not alive(started)
    assert not client.log_file.parent.exists()
    with pytest.raises(gradwire.Unavailable):
        client.sessions()
    client.close()


def test_a_data_folder_keeps_sessions_even_when_the_block_raises(tmp_path):
    with pytest.raises(ZeroDivisionError), gradwire.local(tmp_path, device="numpy") as first:
        first.create("kept", optimizer={"name": "sgd"}, parameters={"w": [1, 2]})
        raise ZeroDivisionError
    with gradwire.local(tmp_path, device="numpy") as second:
        assert second.session("kept").parameters()["w"].tolist() == [1, 2]
        assert second.api_key != first.api_key


@pytest.mark.parametrize(("flags", "reason"), [({"device": "abacus"}, "abacus"), ({"devise": 1}, "--devise")])
def test_a_failure_to_start_names_its_cause(flags, reason, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(gradwire.Error, match=f"did not start: .*{reason}"):
        gradwire.local(**flags)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("when", ["starting", "serving"])
def test_kill_9_of_the_parent_leaves_nothing(when, tmp_path):
    with script(
        "import gradwire; gradwire.local(device='numpy'); print(flush=True); input()", tmp_path
    ) as parent:
        if when == "serving":
            parent.stdout.readline()
        started = eventually(lambda: psutil.Process(parent.pid).children(recursive=True))
        assert len(started) > 1 or when == "starting"
        assert list(tmp_path.iterdir())
        parent.kill()
    eventually(lambda: not alive(started), what="the end of the server and its Redis")
    assert not list(tmp_path.iterdir())


def test_outlives_an_interrupt_and_a_fork_but_not_the_interpreter(tmp_path):
    text = """
import os, sys, time, gradwire
client = gradwire.local(device="numpy")
if not os.fork():
    sys.exit()
os.wait()
try:
    print(flush=True)
    time.sleep(200)
except KeyboardInterrupt:
    print(client.create("run", optimizer={"name": "sgd"}).name)
"""
    with script(f"import signal; signal.signal(2, signal.default_int_handler){text}", tmp_path) as parent:
        parent.stdout.readline()
        started = psutil.Process(parent.pid).children(recursive=True)
        os.killpg(parent.pid, signal.SIGINT)
        assert parent.communicate()[0] == "run\n"
    assert started
    assert not alive(started)
    assert not list(tmp_path.iterdir())
