import asyncio
import inspect
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest

import gradwire
from tests.support.processes import environment

SGD = {"name": "sgd", "lr": 1}
BASE = np.arange(24.0).reshape(2, 3, 4)
LAYOUTS = {
    "fortran": np.asfortranarray(BASE),
    "transposed": BASE.transpose(2, 0, 1),
    "strided and reversed": BASE[:, ::2, ::-1],
    "big-endian": BASE.astype(">f4"),
    "broadcast": np.broadcast_to(BASE[0, 0], (3, 4)),
    "unaligned and read-only": np.frombuffer(b"\0" + BASE.tobytes(), offset=1),
    "0-d": np.array(3.0),
    "scalar": np.float32(3),
    "integers in lists": [[1, 2], [3, 4]],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_means_the_same_numbers(client, name, layout):
    given = LAYOUTS[layout]
    session = client.create(name, optimizer={"name": "sgd", "lr": 3}, parameters={"w": given})
    assert session.step({"w": given})["w"].tolist() == (-2 * np.array(given)).tolist()


def test_returned_arrays_are_never_overwritten(client, name):
    ones = {"w": np.ones(200_000, np.float32)}
    session = client.create(name, optimizer=SGD, parameters=ones)
    # Only slices are kept, so the memory under them is all that stops its reuse.
    kept = [session.step(ones)["w"][5:8] for _ in range(6)]
    assert [part.tolist() for part in kept] == [[-k] * 3 for k in range(6)]
    kept[0] += 1  # they are the caller's to change


def test_a_large_step_allocates_no_copy(client, name):
    ones = {"w": np.ones(4_000_000, np.float32)}
    session = client.create(name, optimizer=SGD, parameters=ones)
    session.step(ones)
    tracemalloc.start()
    try:
        assert session.step(ones)["w"][-1] == -1
        assert tracemalloc.get_traced_memory()[1] < ones["w"].nbytes / 10
    finally:
        tracemalloc.stop()


def test_errors_are_typed(client, name):
    session = client.create(name, optimizer=SGD, parameters={"w": 0})
    session.step({"w": 1})
    with pytest.raises(gradwire.Stale) as stale:
        session.step({"w": 1}, base_version=0)
    assert (stale.value.version, stale.value.status, isinstance(stale.value, gradwire.Conflict)) == (
        1,
        409,
        True,
    )
    with pytest.raises(gradwire.NotFound, match="absent"):
        client.session("absent").status()
    with pytest.raises(TimeoutError):
        session.parameters(after=1, timeout_s=0.05)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"gradients": np.ones(1)}, "mapping"),
        ({"gradients": {"w": None}}, "'w'"),
        ({"gradients": {"w": np.ones(1, complex)}}, "complex128"),
        ({"gradients": {"w": [[1], [1, 2]]}}, "'w'"),
        ({"gradients": {"w": 1}, "optimizer": {"lr": np.nan}}, "'optimizer.lr' is nan"),
        ({"gradients": {"w": 1}, "key": "a\r\nb"}, "printable"),
    ],
)
def test_what_cannot_be_sent_is_refused_by_name(client, arguments, message):
    with pytest.raises(gradwire.Invalid, match=message):
        client.session("any").step(**arguments)


def test_threads_may_share_a_client(client, name):
    session = client.create(name, optimizer=SGD, parameters={"w": 0})
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(session.step, [{"w": 1}] * 80))
    assert session.parameters()["w"] == -80


FORKING = """
import os, sys, gradwire
session = gradwire.Client(sys.argv[1]).session(sys.argv[2])
session.step({"w": 1})  # The children inherit its connection and its idempotency key.
is_parent = os.fork() and os.fork()
for _ in range(20):
    session.step({"w": 1})
if is_parent:
    os.wait()
    os.wait()
"""


def test_forked_children_may_share_a_client(server, client, name):
    """In a process of its own, because pytest's has threads, which make a fork unsafe."""
    session = client.create(name, optimizer=SGD, parameters={"w": 0})
    subprocess.run([sys.executable, "-c", FORKING, server.url, name], env=environment(), check=True)
    assert session.parameters()["w"] == -61


def test_the_async_client_does_the_same(server, name, tmp_path):
    async def main():
        async with gradwire.AsyncClient(server.url) as client:
            ones = {"w": np.ones(1_000_000, np.float32)}
            session = await client.create(name, optimizer=SGD, parameters=ones)
            waiting = asyncio.create_task(session.parameters(after=7))
            replies = await asyncio.gather(*(session.step(ones) for _ in range(8)))
            assert sorted((reply.version, reply["w"][-1]) for reply in replies) == [
                (v, 1 - v) for v in range(1, 9)
            ]
            assert (await waiting).version == 8
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(session.parameters(after=8), 0.05)
            await session.save(tmp_path / "file")
            copy = await client.restore(f"{name}-copy", tmp_path / "file")
            assert (await (await copy.fork(f"{name}-fork")).parameters())["w"][0] == -7
            await session.delete()
            with pytest.raises(gradwire.NotFound):
                await session.status()

    asyncio.run(main())


@pytest.mark.parametrize(
    "pair", [(gradwire.Client, gradwire.AsyncClient), (gradwire.Session, gradwire.AsyncSession)]
)
def test_both_clients_have_the_same_methods(pair):
    blocking, awaiting = (
        {
            name: list(inspect.signature(m).parameters)
            for name, m in inspect.getmembers(kind, callable)
            if name[0] != "_"
        }
        for kind in pair
    )
    assert blocking == awaiting


def test_a_proxy_from_the_environment_is_used(server, name, monkeypatch):
    monkeypatch.setenv("http_proxy", server.url)
    monkeypatch.delenv("no_proxy", raising=False)
    monkeypatch.delenv("NO_PROXY", raising=False)
    # Nothing listens at this address. The server accepts a proxy's form of request, so it stands in for one.
    with gradwire.Client("http://127.0.0.2:9", retry_s=0) as client:
        session = client.create(name, optimizer=SGD, parameters={"w": np.zeros(100_000)})
        assert (session.step({"w": np.ones(100_000)})["w"] == -1).all()
    assert httpx.get(f"{server.url}/v1/sessions/{name}", trust_env=False).json()["version"] == 1


def test_a_file_that_cannot_be_read_is_not_blamed_on_the_server(client, name, tmp_path):
    with pytest.raises(IsADirectoryError):
        client.restore(name, tmp_path)


def test_progress_is_told_of_tensors_in_memory_too(client, name):
    session = client.create(name, optimizer=SGD, parameters={"w": 0})
    told = []
    session.set_parameters({"w": 1}, progress=lambda done, total: told.append(done == total))
    session.load(session.checkpoint(), progress=lambda done, total: told.append(done == total))
    assert told.count(True) == 2


def test_a_download_over_http_reads_no_certificates(server, client, name, tmp_path):
    client.create(name, optimizer=SGD, parameters={"w": 0})
    with server.client(ca_file=tmp_path / "absent.pem") as plain:
        plain.session(name).save(tmp_path / "file")
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_a_stray_file_is_not_taken_for_a_site_s_state(client, name, tmp_path):
    session = client.create(name, parameters={"w": 0}, federation={"quorum": 1})
    next(session.rounds("a", state_dir=tmp_path))
    (folder,) = tmp_path.iterdir()
    (folder / ".DS_Store").touch()
    rounds = session.rounds("a", state_dir=tmp_path)
    first = next(rounds)
    first.state["count"] = np.ones(1)
    assert first.submit({"w": 1})
    assert next(rounds).state["count"] == 1
    assert (folder / ".DS_Store").exists()
