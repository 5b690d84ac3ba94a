"""The data folder: when its disk is full, after a deletion, and after a power cut."""

import errno
import os
import shutil
import subprocess
from contextlib import suppress

import numpy as np
import pytest

import gradwire
from gradwire_service.redis_server import tail
from tests.support.processes import GRADWIRE, Server, environment, eventually

SGD = {"name": "sgd", "lr": 1}


@pytest.fixture
def small_disk(tmp_path):
    """100 MB of tmpfs, which also has no O_DIRECT on older kernels."""
    folder = tmp_path / "data"
    folder.mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=100m", "none", folder], capture_output=True
    ).returncode:
        pytest.skip("needs the right to mount a small file system")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def ones(size=500_000):
    return {"w": np.ones(size, np.float32)}


@pytest.mark.parametrize("flags", [[], ["--blobs", "redis"]], ids=["folder", "redis"])
def test_a_disk_that_sessions_fill_refuses_only_writes(small_disk, tmp_path, flags):
    with Server(tmp_path, *flags) as server, server.client(retry_s=0) as client:
        redis = server.redis_process()
        made = []
        with pytest.raises(gradwire.NoRoom, match="disk"):
            for number in range(100):
                made.append(client.create(str(number), optimizer=SGD, parameters=ones()))
        assert len(made) > 10
        assert 0 < client.storage()["disk_free_bytes"] < 70e6
        assert (made[0].parameters()["w"] == 1).all()
        made[0].save(tmp_path / "saved")
        for session in made[1:]:
            session.delete()

        def steps_again():
            with suppress(gradwire.NoRoom):
                return made[0].step(ones())

        assert (eventually(steps_again)["w"] == 0).all()
        assert server.redis_process() == redis


def test_a_disk_that_something_else_fills_still_reads_and_deletes(small_disk, tmp_path):
    with Server(tmp_path) as server, server.client() as client:
        kept, doomed = (client.create(name, optimizer=SGD, parameters=ones(10)) for name in "ab")
        with (small_disk / "other").open("wb", buffering=0) as other, pytest.raises(OSError) as full:
            while True:
                other.write(bytes(1 << 16))
        assert full.value.errno == errno.ENOSPC
        eventually(lambda: not (small_disk / "redis" / "ballast").exists())
        with pytest.raises(gradwire.NoRoom):
            kept.step(ones(10))
        doomed.delete()
        assert kept.parameters().version == 0
        (small_disk / "other").unlink()
        eventually(lambda: client.storage()["disk_free_bytes"] > 50e6)

        def steps_again():
            with suppress(gradwire.NoRoom):
                return kept.step(ones(10))

        assert eventually(steps_again).version == 1


@pytest.mark.parametrize("flags", [[], ["--blobs", "redis"]], ids=["folder", "redis"])
def test_a_deleted_session_s_bytes_leave_every_file(tmp_path, flags):
    secret = np.float32([0.1234567] * 4).tobytes()

    def files_with_the_secret():
        with suppress(FileNotFoundError):
            return [path for path in server.data.rglob("*") if path.is_file() and secret in path.read_bytes()]

    with Server(tmp_path, *flags) as server, server.client() as client:
        for size in (10, 10_000, 500_000):
            session = client.create(str(size), parameters=ones(size), federation={"quorum": 1})
            for version in range(12):
                session.submit(deltas={"w": ones(size)["w"] * 0.1234567}, client="a", base_version=version)
        assert files_with_the_secret()
        for size in (10, 10_000, 500_000):
            client.session(str(size)).delete()
        eventually(lambda: files_with_the_secret() == [])


@pytest.fixture
def killed(tmp_path):
    """A server that was killed after three steps, and the file that its Redis was appending to."""
    with Server(tmp_path) as server, server.client() as client:
        session = client.create("s", optimizer=SGD, parameters=ones(10))
        for _ in range(3):
            session.step(ones(10))
        server.redis_process().kill()
        server.kill()
    return server, tail.last_file(server.data / "redis" / "appendonlydir")


UNFINISHED = b"*1\r\n$5\r\nMULTI\r\n*3\r\n$3\r\nSET\r\n$1\r\nk\r\n"


@pytest.mark.parametrize(
    "end",
    [bytes(3_000_000), UNFINISHED + b"$900\r\nab" + bytes(4096), UNFINISHED + b"$1\r\nv\r\n", b"*3\r"],
    ids=["zeros", "half a value", "half a transaction", "half a length"],
)
def test_after_a_power_cut_it_starts_with_every_acknowledged_write(killed, end):
    server, file = killed
    file.write_bytes(file.read_bytes() + end)
    with server, server.client() as client:
        assert (client.session("s").step(ones(10))["w"] == -3).all()
        assert f'"bytes": {len(end)}' in server.output()


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:300] + bytes(500) + text[800:],
        lambda text: text.replace(b"$5\r\nRPUSH", b"$99999\r\nR", 1),
    ],
    ids=["zeros", "a length"],
)
def test_damage_before_the_end_is_named_and_nothing_is_cut(killed, damage):
    server, file = killed
    damaged = damage(file.read_bytes())
    file.write_bytes(damaged)
    command = [*GRADWIRE, "serve", "--port", "0", "--data-dir", server.data]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=60)
    assert (done.returncode, "is damaged" in done.stderr) == (1, True), done.stderr
    assert file.read_bytes() == damaged


def test_the_room_that_is_left_is_shown(server, client, http):
    room = client.storage()
    disk = os.statvfs(server.data)
    assert room["disk_free_bytes"] == pytest.approx(disk.f_bavail * disk.f_frsize, rel=0.2)
    assert room["redis_used_bytes"] + room["redis_free_bytes"] == server.redis().info("memory")["maxmemory"]
    metrics = http.get("/metrics").text
    assert "\ngradwire_disk_free_bytes " in metrics and "\ngradwire_redis_free_bytes " in metrics


def test_a_copy_of_a_stopped_server_s_folder_is_a_backup(tmp_path):
    with Server(tmp_path / "first") as server, server.client() as client:
        client.create("s", optimizer=SGD, parameters=ones()).step(ones())
    shutil.copytree(server.data, tmp_path / "second" / "data")
    shutil.rmtree(server.data)
    with Server(tmp_path / "second") as server, server.client() as client:
        assert (client.session("s").step(ones())["w"] == -1).all()
