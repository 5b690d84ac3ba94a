"""`gradwire backup` and `restore`."""

import json
import threading
from pathlib import Path

import numpy as np
import pytest

import gradwire
from gradwire import codec
from tests.support.processes import Server

PRIVATE = {"quorum": 2, "privacy": {"clip_norm": 9, "noise_multiplier": 1e-3}}


def send(session, client, delta, version=0, **fields):
    return session.submit(deltas={"w": [delta]}, client=client, base_version=version, **fields)


def test_a_backup_moves_everything_to_another_server_and_store(run, client, name, tmp_path, blobs):
    gradient = {"w": np.linspace(-1, 1, 300_000, dtype=np.float32)}
    trained = client.create(f"{name}/é", optimizer={"name": "adam"}, parameters=gradient)
    trained.step(gradient, metrics={"loss": 2}, key="first")
    median = client.create(
        f"{name}-median", parameters={"w": [0]}, federation={"quorum": 3, "aggregator": "median"}
    )
    for site, delta in (("a", 1), ("b", 5)):
        send(median, site, delta)
    token = median.create_token("c")["token"]
    timed = client.create(
        f"{name}-timed", parameters={"w": [0]}, federation={"min_clients": 1, "deadline_s": 3}
    )
    send(timed, "a", 4)
    empty = client.create(f"{name}-empty", optimizer={"name": "sgd"})

    assert run("backup", "saved", trained.name, median.name, timed.name, empty.name).status == 0
    with Server(tmp_path / "other", "--blobs", blobs) as other, other.client() as there:
        assert run("restore", "saved", "--url", other.url).out == "restored 4 session(s)\n"
        other.kill()
        other.start()
        copy = there.session(trained.name)
        assert copy.status()["id"] != trained.status()["id"]
        assert copy.history() == trained.history()
        assert copy.step(gradient, metrics={"loss": 2}, key="first").replayed
        np.testing.assert_array_equal(copy.step(gradient)["w"], trained.step(gradient)["w"])
        with other.client(api_key=token) as site:
            send(site.session(median.name), None, 99)
        assert there.session(median.name).parameters()["w"] == [5]
        assert there.session(timed.name).parameters(after=0, timeout_s=60)["w"] == [4]


def test_each_backup_is_one_moment_of_a_session_that_trains(client, name, tmp_path):
    session = client.create(name, optimizer={"name": "sgd", "lr": 1}, parameters={"w": np.zeros(50_000)})
    done = threading.Event()

    def train():
        while not done.is_set():
            session.step({"w": -np.ones(50_000)})

    trainer = threading.Thread(target=train)
    trainer.start()
    try:
        for number in range(5):
            session.parameters(after=3 * number)
            session.backup(tmp_path / "file")
            copy = client.restore_backup(f"{name}-copy", tmp_path / "file", if_exists="replace")
            parameters = copy.parameters()
            assert (
                set(parameters["w"])
                == {parameters.version, copy.history()[-1]["version"]}
                == {parameters.version}
            )
    finally:
        done.set()
        trainer.join()


def test_going_back_keeps_revocations_and_privacy_spent_and_leaves_out_a_private_round(
    run, client, server, name
):
    session = client.create(name, parameters={"w": [0]}, federation=PRIVATE)
    tokens = {site: session.create_token(site)["token"] for site in ("good", "bad")}
    send(session, "a", 0.7654321, key="k")
    run("backup", "saved", name)
    assert np.float64(0.7654321).tobytes() not in Path("saved/0.safetensors").read_bytes()
    send(session, "b", 1)
    session.revoke_tokens(client="bad")

    assert run("restore", "saved").refused(4, "--if-exists")
    assert run("restore", "saved", "--if-exists", "keep").out == "restored 0 session(s)\n"
    assert run("restore", "saved", "--if-exists", "replace").status == 0

    status = session.status()
    assert (status["version"], status["round"]["received"], status["privacy"]["rounds"]) == (0, 0, 1)
    assert not send(session, "a", 0.7654321, key="k").replayed
    assert server.client(api_key=tokens["good"]).session(name).status()["version"] == 0
    with pytest.raises(gradwire.Unauthorized):
        server.client(api_key=tokens["bad"]).session(name).status()


def flip(path):
    text = bytearray(path.read_bytes())
    text[-1] ^= 1
    path.write_bytes(text)


@pytest.mark.parametrize(
    ("damage", "says"),
    [
        (lambda folder: (folder / "manifest.json").unlink(), "did not finish"),
        (lambda folder: (folder / "manifest.json").write_text(json.dumps({})), "damaged"),
        (lambda folder: (folder / "1.safetensors").unlink(), "incomplete"),
        (lambda folder: flip(folder / "1.safetensors"), "damaged"),
    ],
)
def test_a_bad_backup_restores_nothing(run, client, name, damage, says):
    sessions = [client.create(f"{name}-{i}", optimizer={"name": "sgd"}, parameters={"w": [1]}) for i in "ab"]
    run("backup", "saved", *(session.name for session in sessions))
    assert run("backup", "saved").refused(4, "not empty")
    for session in sessions:
        session.delete()
    damage(Path("saved"))
    assert run("restore", "saved").refused(1, says)
    assert client.sessions(search=f"{name}-") == []


def test_the_server_refuses_a_damaged_backup_and_a_checkpoint(client, session, tmp_path):
    session.backup(tmp_path / "backup")
    body = np.fromfile(tmp_path / "backup", np.uint8)
    codec.decode(body)[1]["w"][0] += 1
    for file, says in ((body, "checksum"), (session.checkpoint(), "not a backup")):
        with pytest.raises(gradwire.Invalid, match=says):
            client.restore_backup(f"{session.name}-copy", file)
