"""What a killed server stored in format 2 opens whole. `recipes_2.py` says what that was."""

import json
import tarfile
from pathlib import Path

import pytest

from tests.formats.dumps import serving

HERE = Path(__file__).parent
FACTS = json.loads((HERE / "facts-2.json").read_text())


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("format-2")
    with tarfile.open(HERE / "blobs-2.tar.gz") as archive:
        archive.extractall(folder)
    with serving(HERE / "redis-2.json", folder, "--blobs", folder / "blobs") as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    with server.client() as connected:
        yield connected


def test_blobs_kept_versions_and_labels(client):
    session = client.session("trained")
    assert [set(session.parameters(version=v)["w"]) for v in (1, "best", 3, 4)] == [{-1}, {-2}, {-3}, {-1}]
    label = session.label("best")
    assert (label.extra, label.tensors["rng"].tolist()) == ({"epoch": 7}, [0, 1, 2])
    client.create("trained", optimizer={"name": "sgd", "lr": 1}, keep={"last": 3}, if_exists="keep")


@pytest.mark.parametrize("from_backup", [False, True])
def test_a_study_goes_on_with_its_records(client, server, from_backup):
    if from_backup:
        client.restore_backup("study", HERE / "backup-2.safetensors", if_exists="replace")
    session = client.session("study")
    assert [event["type"] for event in session.events()[:3]] == [
        "created",
        "token_created",
        "settings_changed",
    ]
    assert [(row["kind"], row["client"]) for row in session.evaluations()][::2] == [
        ("training", "a"),
        ("evaluation", "a"),
    ]
    assert (session.history()[1]["evaluation"], session.history()[1]["cut"]) == ({"accuracy": 0.5}, ["a"])
    with server.http() as http:
        assert http.get("/v1/sessions/study?client=a").json()["site"]["applied_tag"] == "first"
    with server.client(api_key=FACTS["token"]) as site:
        round = next(site.session("study").rounds())
        assert round.config == 1
        round.submit(round.parameters)
    assert session.parameters()["w"] == 4 / 2 + 4 / (1 + 3)


def test_a_secret_draw_and_what_was_spent(client):
    pytest.importorskip("dp_accounting")
    assert client.session("sampled").status()["round"]["cohort"] == FACTS["drawn"]
    for session in (client.session("sampled"), client.restore("copy", HERE / "checkpoint-2.safetensors")):
        spent = session.status()["privacy"]
        assert (spent["rounds"], spent["max_epsilon"]) == (1, 9)
        assert spent["epsilon"] < spent["epsilon_unsampled"] == pytest.approx(4.377, abs=1e-3)


def test_a_secure_round_is_unmasked(client, server):
    with server.http() as http:
        assert http.post("/v1/sessions/secure/secure/unmask", json=FACTS["unmask"]).status_code == 200
    assert client.session("secure").parameters()["w"] == pytest.approx((1 + 4 + 9) / (1 + 2 + 3))
