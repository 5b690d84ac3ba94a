"""Federated sessions that release 0.1.0 stored go on, from the middle of their rounds."""

import json
from pathlib import Path

import pytest

import gradwire
from tests.formats.dumps import serving
from tests.formats.federated_recipes import MODEL, SETTINGS, send

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(HERE / "federated-1.json", tmp_path_factory.mktemp("federated-1")) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    with server.client() as connected:
        yield connected


def test_an_elastic_session_repeats_its_replies_and_goes_on(client):
    session = client.session("elastic")
    first, second = send(session, "a", 8, key="first"), send(session, "b", 6, key="second")
    assert (first.replayed, first["w"], second.replayed, second["w"]) == (True, 8 - 2, True, 6 - 1)
    assert send(session, "a", 7)["w"] == 7 - 0.25 * (7 - 3)


def test_a_private_session_keeps_its_open_round_and_what_it_has_spent(client):
    session = client.session("private")
    assert session.status()["privacy"]["rounds"] == 1
    send(session, "b", 3, version=1)
    assert session.parameters()["w"] == pytest.approx(
        2 + (5 + 1) / 2, abs=0.01
    )  # The first was clipped to 5.
    assert session.status()["privacy"]["rounds"] == 2


def test_an_open_robust_round_keeps_its_contributions_and_tokens(client, server):
    session = client.session("krum")
    send(session, "d", 5)
    with server.client(api_key=json.loads((HERE / "federated-1-token.json").read_text())["token"]) as site:
        send(site.session("krum"), None, 99)
    assert dict(session.parameters()) == {"w": 4, "bn.running_var": 8, "n": 4}
    assert session.history()[-1]["selected"] == ["c"]


def test_an_open_mean_takes_a_partial_contribution(client):
    session = client.session("mean")
    session.submit(parameters={"w": [5]}, client="c", base_version=0, weight=4)
    assert dict(session.parameters()) == {"w": (1 + 9 + 20) / 8, "bn.running_var": (2 + 18 + 4) / 8, "n": 3}


@pytest.mark.parametrize("name", SETTINGS)
def test_the_script_that_made_a_session_still_fits_it(client, name):
    client.create(name, parameters=MODEL, if_exists="keep", **SETTINGS[name])
    client.create(name, parameters=MODEL, if_exists="replace", key="made", **SETTINGS[name])  # only a repeat
    with pytest.raises(gradwire.AlreadyExists, match="clip"):
        client.create(name, parameters=MODEL, if_exists="keep", clip={"value": 1}, **SETTINGS[name])


def test_a_stored_session_keeps_its_settings(client):
    assert client.session("mean").status()["round"]["min_clients"] == 1
    fork = client.session("async").fork("async-fork", federation={"mode": "elastic"}).status()
    assert not fork["tensors"]["bn.running_var"]["buffer"]  # Its own list had replaced the default one.
    assert fork["settings"]["federation"]["alpha"] == 0.1
