"""Checkpoints, forks and restarts go on with the bits of an unbroken run."""

import numpy as np
import pytest
import safetensors.numpy
from ml_dtypes import bfloat16

import gradwire
from gradwire import codec
from gradwire_workers.backends import select
from tests.support import machine
from tests.support.processes import Server

SHAPES = {"matrix": (6, 5), "bias": (5,), "scale": (), "empty": (0, 2)}
SETUPS = {
    "nadam, mid-schedule, with noise": {
        "optimizer": {"name": "nadam", "lr": 0.01},
        "schedule": {"name": "exponential", "rate": 0.9, "every": 2},
        "noise": {"scale": 0.01, "seed": 3},
        "clip": {"global_norm": 1},
    },
    "dampened momentum, on a plateau": {
        "optimizer": {"name": "sgd", "lr": 0.1, "momentum": 0.9, "dampening": 0.5},
        "schedule": {"name": "plateau", "metric": "loss", "patience": 2},
    },
    "muon, adafactor and a shared count": {
        "optimizer": {"name": "adamw", "preset": "keras"},
        "groups": [
            {"match": ["matrix"], "optimizer": {"name": "muon"}},
            {"match": ["bias"], "optimizer": {"name": "adafactor"}},
        ],
    },
}


def tensors(seed, dtype):
    rng = np.random.default_rng(seed)
    return {name: np.asarray(rng.normal(size=shape)).astype(dtype) for name, shape in SHAPES.items()}


def run(session, steps, dtype):
    for k in steps:
        gradients = tensors(k + 1, dtype)
        if k % 3 == 0:
            del gradients["bias"]
        echo = session.parameters() if k == 2 else None
        session.step(gradients, metrics={"loss": 1}, parameters=echo)
    fields, arrays = codec.decode(session.checkpoint())
    return fields, {name: (array.dtype, array.shape, array.tobytes()) for name, array in arrays.items()}


def create(client, name, setup, dtype):
    return client.create(name, parameters={**tensors(0, dtype), "count": np.array(3)}, **SETUPS[setup])


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, bfloat16])
@pytest.mark.parametrize("setup", SETUPS)
def test_five_steps_a_checkpoint_or_fork_and_five_more_equal_ten(client, name, tmp_path, setup, dtype):
    unbroken = run(create(client, name, setup, dtype), range(10), dtype)
    half = create(client, f"{name}-half", setup, dtype)
    run(half, range(5), dtype)
    half.save(tmp_path / "half.safetensors")
    restored = client.restore(f"{name}-restored", tmp_path / "half.safetensors")
    assert run(restored, range(5, 10), dtype) == unbroken
    assert run(half.fork(f"{name}-fork"), range(5, 10), dtype) == unbroken
    assert (half.status()["version"], restored.parameters()["bias"].dtype) == (5, dtype)


def test_replay_on_another_backend_after_a_kill_equals_an_unbroken_run(tmp_path):
    cases = [(setup, dtype) for setup in SETUPS for dtype in (np.float32, bfloat16)]
    with Server(tmp_path, "--device", "numpy") as server, server.client() as other:
        sessions = [create(other, str(index), *case) for index, case in enumerate(cases)]
        halves = [run(session, range(5), dtype) for session, (_, dtype) in zip(sessions, cases, strict=True)]
        server.kill()
    with Server(tmp_path, "--device", "numba") as server, server.client() as other:
        for index, (setup, dtype) in enumerate(cases):
            assert run(other.session(str(index)), (), dtype) == halves[index]
            unbroken = run(create(other, f"unbroken-{index}", setup, dtype), range(10), dtype)
            assert run(other.session(str(index)), range(5, 10), dtype) == unbroken


def test_the_official_library_opens_a_checkpoint(client, name, tmp_path):
    session = client.create(name, optimizer={"name": "adam"}, parameters={"w": [1]})
    session.step({"w": [2]})
    session.save(tmp_path / "file")
    assert safetensors.numpy.load_file(tmp_path / "file") == {
        "w": pytest.approx(0.999),
        "@state/exp_avg/w": pytest.approx(0.1 * 2),
        "@state/exp_avg_sq/w": pytest.approx(0.001 * 4),
    }
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_a_fork_keeps_state_under_new_hyperparameters_and_drops_it_under_a_new_rule(client, name):
    session = client.create(name, optimizer={"name": "sgd", "lr": 1, "momentum": 0.5}, parameters={"w": 0})
    session.step({"w": 4})
    assert session.fork(f"{name}-slow", optimizer={"lr": 0.25}).step({"w": 0})["w"] == -4 - 0.25 * 2
    adam = session.fork(f"{name}-adam", optimizer={"name": "adam", "lr": 1}, key="k")
    assert adam.step({"w": -3})["w"] == pytest.approx(-3)
    assert session.step({"w": 0})["w"] == -6
    assert session.fork(adam.name, optimizer={"name": "adam", "lr": 1}, key="k").status()["step"] == 1
    with pytest.raises(gradwire.AlreadyExists):
        session.fork(adam.name)


@pytest.mark.parametrize(
    ("fields", "arrays", "message"),
    [
        ({"format": 99}, {}, "newer gradwire"),
        ({"format": None}, {}, "not a checkpoint"),
        ({}, {"@state/exp_avg/w": np.array([np.nan, 0])}, "exp_avg/w' holds nan"),
        ({}, {"@state/exp_avg/w": np.zeros(3)}, r"shape \[3\], not \[2\]"),
        ({}, {"@state/exp_avg/v": np.zeros(2)}, "unknown tensor 'v'"),
        ({}, {"w": np.array([np.inf, 0])}, "'w' holds inf"),
        ({"dtypes": {"w": "float16"}}, {"w": np.array([1e6, 0], np.float32)}, "too large for float16"),
    ],
)
def test_a_wrong_checkpoint_replaces_nothing(client, name, fields, arrays, message):
    session = client.create(name, optimizer={"name": "adam"}, parameters={"w": [1, 2]})
    good_fields, good_arrays = codec.decode(session.checkpoint())
    fields = {key: value for key, value in (good_fields | fields).items() if value is not None}
    with pytest.raises(gradwire.Invalid, match=message):
        client.restore(name, codec.pack(fields, good_arrays | arrays), if_exists="replace")
    assert session.parameters()["w"].tolist() == [1, 2]


def test_loading_a_checkpoint_keeps_the_session_and_changes_its_contents(client, name):
    momentum = {"name": "sgd", "lr": 1, "momentum": 0.5}
    source = client.create(f"{name}-source", optimizer=momentum, parameters={"w": [0]})
    source.step({"w": [-4]})
    session = client.create(name, optimizer={"name": "adam"}, parameters={"old": [0]}, clip={"value": 1})
    session.step({"old": [1]}, metrics={"loss": 3})
    token = session.create_token("viewer")
    before = session.status()

    for stale in ({"base_version": 0}, {"session_id": "another"}):
        with pytest.raises(gradwire.Stale):
            session.load(source.checkpoint(), **stale)
    after = session.load(source.checkpoint(), base_version=1, session_id=before["id"])

    assert (after["id"], after["version"], after["step"]) == (before["id"], 2, 1)
    assert session.step({"w": [-9]})["w"] == [4 + 0.5 * 4 + 1]  # The session's own clipping still holds.
    assert set(codec.decode(session.checkpoint())[1]) == {"w", "@state/momentum_buffer/w"}
    assert session.history()[1]["metrics"] == {"loss": 3}
    assert [each["id"] for each in session.tokens()] == [token["id"]]


def test_a_federated_session_loads_no_checkpoint(client, name):
    session = client.create(name, parameters={"w": [0]}, federation={"quorum": 2})
    with pytest.raises(gradwire.Conflict, match="federated"):
        session.load(session.checkpoint())


@pytest.mark.parametrize("setup", [name for name in SETUPS if "muon" not in name])
def test_compiled_loops_replay_numpy_s_log(setup, monkeypatch):
    live = machine.Machine(tensors(0, np.float32), **SETUPS[setup])
    for k in range(5):
        live.write("step", gradients=tensors(k + 1, np.float32))
    monkeypatch.setattr(machine, "BACKEND", select("numba", wait=True))
    assert live.replayed() == (live.session, machine.values(live.arrays))
