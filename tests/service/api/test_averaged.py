"""The `ema` setting, and reads of averaged weights."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gradwire
from tests.support.machine import Machine, values
from tests.support.processes import Server

SGD = {"name": "sgd", "lr": 1}
GRADIENTS = np.random.default_rng(0).normal(size=(6, 4, 4))


def averaged(session, **options):
    return {name: value.tolist() for name, value in session.parameters(averaged=True, **options).items()}


@pytest.fixture
def session(client, name):
    """Its w has been 8 and then 4, so the average is 7."""
    parameters = {"w": 10, "idle": 1, "running_mean": 2}
    made = client.create(name, optimizer=SGD, ema={"decay": 0.75}, keep={"last": 9}, parameters=parameters)
    made.step({"w": 2})
    made.step({"w": 4})
    return made


def test_every_way_of_reading(session, http, tmp_path):
    expected = {"w": 7, "idle": 1, "running_mean": 2}
    assert session.parameters()["w"] == 4
    assert averaged(session) == averaged(session, after=1) == averaged(session, dtype="float16") == expected
    assert session.parameters()["w"] == 4
    assert http.get(f"/v1/sessions/{session.name}/parameters?averaged=true").json()["parameters"] == expected
    assert session.read(["w"], averaged=True) == {"w": 7}
    assert [averaged(session, version=version)["w"] for version in (0, 1, 2)] == [10, 8, 7]
    session.save_model(tmp_path, averaged=True)
    assert gradwire.codec.decode(np.fromfile(tmp_path / "model.safetensors", np.uint8))[1]["w"] == 7


def test_a_checkpoint_a_fork_and_a_rewind_carry_the_average(session, client):
    copies = [client.restore(f"{session.name}-a", session.checkpoint()), session.fork(f"{session.name}-b")]
    session.step({"w": 100})
    session.rewind(2)
    for each in (session, *copies):
        each.step({"w": 1})
        assert averaged(each)["w"] == 0.75 * 7 + 0.25 * 3


def test_a_new_decay_goes_on_and_switching_it_off_forgets(session):
    fork = session.fork(f"{session.name}-off", ema=None)
    session.configure(ema=0.5)
    session.step({"w": 1})
    assert averaged(session)["w"] == (7 + 3) / 2
    session.configure(ema=None)
    for each, w in [(session, 3), (fork, 4)]:
        assert len(gradwire.codec.decode(each.checkpoint())[1]) == 3
        with pytest.raises(gradwire.Conflict, match="keeps no average"):
            averaged(each)
        each.configure(ema={})
        assert averaged(each)["w"] == w


def test_a_refused_step_or_setting_leaves_the_average(session):
    with pytest.raises(gradwire.NotFinite):
        session.step({"w": 1e300}, optimizer={"lr": 1e300})
    for ema in (1, -0.1, True, {"rate": 0.9}):
        with pytest.raises(gradwire.Invalid, match="ema"):
            session.configure(ema=ema)
    assert averaged(session)["w"] == 7


def test_rounds_are_averaged_and_a_site_cannot_read_that(tmp_path):
    with Server(tmp_path, env={"GRADWIRE_API_KEY": "k" * 32}) as server, server.client() as client:
        session = client.create("rounds", federation={"quorum": 1}, ema=0.5, parameters={"w": 0})
        for version in range(2):
            session.submit(client="a", base_version=version, deltas={"w": 4})
        assert averaged(session) == {"w": 6}
        with server.client(api_key=session.create_token("a")["token"]) as site:
            assert site.session("rounds").parameters() == {"w": 8}
            with pytest.raises(gradwire.Forbidden, match="no average"):
                averaged(site.session("rounds"))


def test_a_schedule_free_rule_gives_the_mean_of_its_iterates(client, name):
    groups = [{"match": ["plain"], "optimizer": SGD}]
    optimizer = {"name": "schedule_free_sgd"}
    session = client.create(name, optimizer=optimizer, groups=groups, parameters={"w": [9, 0], "plain": 5})
    assert averaged(session) == {"w": [9, 0], "plain": 5}
    for gradient in (1, 2, 3):
        session.step({"w": [gradient, 0], "plain": 1}, optimizer={"momentum": 0.5})
    assert averaged(session) == {"w": pytest.approx([(8 + 6 + 3) / 3, 0]), "plain": 2}
    assert session.read(rows={"w": [0]}, averaged=True)["w"] == pytest.approx([17 / 3])


def test_an_average_beyond_its_tensors_dtype_is_refused(client, name):
    optimizer = {"name": "schedule_free_sgd", "momentum": 0.1}
    session = client.create(name, optimizer=optimizer, parameters={"w": np.float16([0])})
    session.step({"w": [1.0]})
    session.set_parameters({"w": np.float16([60_000])})
    with pytest.raises(gradwire.NotFinite, match="too large for float16"):
        averaged(session)
    assert np.isfinite(averaged(session, dtype="float32")["w"])


def test_new_rules_and_their_averages_end_with_the_same_bits_after_a_crash(tmp_path):
    rules = ["ademamix", "adopt", "prodigy", "schedule_free_adamw", {"name": "adam", "cautious": True}]
    rules.append({"name": "soap", "precondition_frequency": 2})
    start = {"a": np.float32(GRADIENTS[0]), "b": np.ones(4)}

    def train(session, gradients):
        for gradient in gradients:
            session.step({"a": gradient + 1, "b": gradient[0] + 1})

    def bits(session):
        return {
            name: array.tobytes() for name, array in gradwire.codec.decode(session.checkpoint())[1].items()
        }

    with Server(tmp_path, "--device", "numpy") as server, server.client() as client:
        pairs = [
            [client.create(f"{i}-{j}", optimizer=rule, ema=0.9, parameters=start) for j in range(2)]
            for i, rule in enumerate(rules)
        ]
        for unbroken, broken in pairs:
            train(unbroken, GRADIENTS)
            train(broken, GRADIENTS[:3])
        expected = [bits(unbroken) for unbroken, _ in pairs]
        server.kill()
        server.start()
        for _, broken in pairs:
            train(broken, GRADIENTS[3:])
        assert [bits(broken) for _, broken in pairs] == expected


@settings(max_examples=25)
@given(
    decay=st.floats(0, 0.999),
    steps=st.lists(st.tuples(st.floats(-9, 9), st.none() | st.integers(0, 2)), min_size=1, max_size=6),
)
def test_dense_and_sparse_steps_give_the_recurrence_and_replay_to_it(decay, steps):
    machine = Machine({"w": [1, 2, 3]}, optimizer=SGD, ema=decay)
    w = np.array([1.0, 2, 3])
    expected = None
    for gradient, row in steps:
        if row is None:
            machine.write("step", gradients={"w": [gradient] * 3})
        else:
            machine.write("step", gradients={"w": [gradient]}, rows={"w": np.array([row])})
        w[slice(None) if row is None else row] -= gradient
        expected = w.copy() if expected is None else decay * expected + (1 - decay) * w
    assert machine.arrays["state"]["ema-weights/w"] == pytest.approx(expected, abs=1e-12)
    assert machine.replayed() == (machine.session, values(machine.arrays))
