"""A session that changes under its participants."""

import numpy as np
import pytest

import gradwire


def add(round, amount):
    return round.submit({name: tensor + amount for name, tensor in round.parameters.items()})


def test_work_on_a_replaced_session_stays_out_of_the_new_one(federate, client, name):
    session = federate({"w": 0}, quorum=1)
    old = session.status()["id"]
    rounds = session.rounds("a")
    round = next(rounds)
    client.create(name, parameters={"w": 100}, federation={"quorum": 1}, if_exists="replace")
    with pytest.raises(gradwire.Stale, match="replaced"):
        session.submit(parameters={"w": 1}, client="a", base_version=0, session_id=old)
    assert add(round, 1) is False
    assert add(next(rounds), 1)
    assert session.parameters()["w"] == 101


def test_a_tensor_added_between_rounds_is_trained(federate):
    session = federate({"w": [0]}, quorum=1)
    rounds = session.rounds("a", compression="int8")
    add(next(rounds), 127)
    session.set_parameters({"v": [1]}, add=True)
    assert add(next(rounds), 127)
    assert session.parameters()["v"] == 128


def test_a_change_to_elastic_yields_the_clients_own_parameters(federate):
    session = federate({"w": 0}, quorum=1)
    rounds = session.rounds("a")
    add(next(rounds), 1)
    alpha = session.configure(federation={"mode": "elastic", "alpha": 0.25})["settings"]["federation"][
        "alpha"
    ]
    add(next(rounds), 8)
    assert next(rounds).parameters["w"] == 9 - alpha * 8


@pytest.mark.parametrize("in_time", [True, False])
def test_a_change_to_buffered_makes_no_stale_submit_raise(federate, in_time):
    session = federate({"w": 0}, quorum=1)
    rounds = session.rounds("a")
    add(next(rounds), 1)
    round = None if in_time else next(rounds)
    session.configure(federation={"mode": "buffered", "quorum": 1})
    round = round or next(rounds)
    add(next(session.rounds("b")), 1)
    assert add(round, 1) is in_time


def test_a_key_holds_however_the_client_is_spelled(federate):
    session = federate({"w": 0}, mode="buffered", quorum=5)
    send = {"deltas": {"w": np.array(1.0)}, "base_version": 0, "key": "k"}
    session.submit(client="a", **send)
    with pytest.raises(gradwire.KeyReused):  # The body differs, so this is not a repeat.
        session.submit(client=["a"], **send)
    assert session.status()["round"]["received"] == 1
