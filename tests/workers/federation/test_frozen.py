"""Frozen weights never move, and sites need not send them."""

import numpy as np
import pytest

import gradwire

PRIVATE = {"privacy": {"clip_norm": 1, "noise_multiplier": 1}}
DECAY = {"name": "adamw", "lr": 0.1, "weight_decay": 0.5}


@pytest.mark.parametrize(
    "federation",
    [
        {"quorum": 1},
        {"quorum": 1, **PRIVATE},
        {"quorum": 1, "aggregator": "median"},
        {"quorum": 1, "mode": "buffered"},
        {"mode": "async"},
        {"mode": "elastic"},
    ],
    ids=str,
)
def test_nothing_that_a_site_sends_moves_them(client, name, federation, caplog):
    model = {"base": [0.1], "adapter": [0.0]}
    session = client.create(name, parameters=model, frozen=["base"], optimizer=DECAY, federation=federation)
    reply = session.submit(parameters={"base": [7], "adapter": [1]}, client="a", base_version=0)
    assert "frozen" in reply.info["ignored"]
    for round in session.rounds("a", until_version=3):
        assert round.parameters["base"] == [0.1]
        assert round.submit({name: tensor + 1 for name, tensor in round.parameters.items()})
    assert "'base', which the session has frozen" in caplog.text
    result = session.parameters()
    assert result["base"] == [0.1]
    assert result["adapter"] != [0]


def test_a_torch_site_uploads_only_what_it_trains_until_the_owner_unfreezes(client, name, monkeypatch):
    torch = pytest.importorskip("torch")
    from gradwire.torch import buffers_of, frozen_of, tensors_of

    model = torch.nn.Sequential(torch.nn.Linear(2, 2).requires_grad_(False), torch.nn.Linear(2, 1))
    before = tensors_of(model)
    session = client.create(
        name, parameters=before, buffers=buffers_of(model), federation={"quorum": 1, **PRIVATE}
    )
    uploads = []
    submit = gradwire.Session._submit
    monkeypatch.setattr(
        gradwire.Session, "_submit", lambda *a, **k: uploads.append(set(k["parameters"])) or submit(*a, **k)
    )
    rounds = session.rounds("a")

    next(rounds).submit(before)
    np.testing.assert_array_equal(session.parameters()["0.weight"], before["0.weight"])
    session.configure(frozen=frozen_of(model.requires_grad_(True)))
    next(rounds).submit(before)

    assert uploads == [{"1.weight", "1.bias"}, set(before)]
    assert (session.parameters()["0.weight"] != before["0.weight"]).all()


def test_freezing_keeps_the_state_and_refuses_gradients_and_typos(client, name):
    momentum = {"name": "sgd", "lr": 1, "momentum": 0.5}
    session = client.create(name, optimizer=momentum, parameters={"w": [0]})
    session.step({"w": [-4]})
    with pytest.raises(gradwire.Invalid, match="matches no tensor"):
        session.configure(frozen=["v"])
    session.configure(frozen=["w"])
    with pytest.raises(gradwire.Invalid, match="frozen"):
        session.step({"w": [1]})
    session.configure(frozen=None)
    assert session.step({"w": [0]})["w"] == [6]


def test_an_open_round_keeps_its_frozen_tensors(client, name):
    session = client.create(name, parameters={"v": [0], "w": [0]}, federation={"quorum": 2})
    session.submit(deltas={"w": [1]}, client="a", base_version=0)
    with pytest.raises(gradwire.Conflict, match="close or abandon"):
        session.configure(frozen=["w"])


def test_an_elastic_site_gets_the_frozen_tensors_that_the_owner_sets(client, name):
    session = client.create(
        name, parameters={"base": 0, "w": 0}, frozen=["base"], federation={"mode": "elastic"}
    )
    rounds = session.rounds("a")
    next(rounds).submit({"w": 10})
    session.set_parameters({"base": 5})
    assert dict(next(rounds).parameters) == {"base": 5, "w": 9}


def test_unfreezing_while_a_private_site_trains_only_costs_it_that_round(client, name):
    model = {"base": 0, "w": 0}
    session = client.create(name, parameters=model, frozen=["base"], federation={"quorum": 1, **PRIVATE})
    rounds = session.rounds("a")
    round = next(rounds)
    session.configure(frozen=None)
    assert (round.submit(model), next(rounds).submit(model)) == (False, True)
