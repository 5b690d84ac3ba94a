import os
import sys

import numpy as np
import pytest

import gradwire
from gradwire.cli import demo
from gradwire.cli.spirals import Spirals, first_model
from tests.support.processes import Server


def test_the_gradient_matches_finite_differences():
    rng = np.random.default_rng(1)
    model, data = first_model(rng), Spirals.draw(50, rng)
    for name, gradient in data.evaluate(model)[1].items():
        shift = rng.normal(0, 1e-6, gradient.shape)
        above, below = (data.evaluate({**model, name: model[name] + s})[0]["loss"] for s in (shift, -shift))
        assert (above - below) / 2 == pytest.approx((gradient * shift).sum(), rel=1e-5)


def test_it_learns_beside_what_is_there(run, monkeypatch):
    pytest.importorskip("dp_accounting")
    with gradwire.local(device="numpy", durability="memory") as client:
        mine = client.create("demo-1-adam", optimizer={"name": "sgd"}, parameters={"w": [1]})
        before = mine.status()
        assert run("demo", "--url", client.url).refused(5, "GRADWIRE_API_KEY")
        monkeypatch.setenv("GRADWIRE_API_KEY", client.api_key)
        shown = run("demo", "--seconds", 0, "--url", client.url)
        assert f"{client.url}/#session=demo-2-federated" in shown.out
        histories = {
            s["name"]: client.session(s["name"]).history() for s in client.sessions(search="demo-2-")
        }
        assert len(histories) == 10
        # How many phones make each of its deadlines depends on the machine's load.
        assert len(histories.pop("demo-2-private")) == 21
        assert client.session("demo-2-private").status()["privacy"]["budget_spent"]
        assert all(history[-1]["metrics"]["accuracy"] > 0.9 for history in histories.values())
        assert client.session("demo-2-secure").status()["round"]["secure"]
        losses = [record["metrics"].get("loss") for record in histories["demo-2-rewound"]]
        assert losses[165] > 10 * losses[120] and losses[-1] < losses[120]
        assert histories["demo-2-rewound"][166]["rewound_to"] == 120
        assert histories["demo-2-federated"][5]["evaluation_count"] >= 4
        rounds = [set(record["participants"]) for record in histories["demo-2-federated"][1:]]
        assert len(rounds) == 20
        assert rounds[1] == rounds[2] == {"north", "south", "east", "west"}

        monkeypatch.setattr("gradwire.cli.demo._STEPS", 2)
        monkeypatch.setattr("gradwire.cli.demo._ROUNDS", 1)
        assert "demo-3-adam" in run("demo", "--seconds", 0, "--url", client.url).out
        assert client.session("demo-2-adam").history() == histories["demo-2-adam"]
        assert mine.status() == before


def test_a_server_with_no_accountant_gets_the_rest(run, monkeypatch, tmp_path):
    (tmp_path / "dp_accounting.py").write_text("raise ImportError")
    path = os.pathsep.join([str(tmp_path), *sys.path])
    monkeypatch.setattr(demo, "_STEPS", 2)
    monkeypatch.setattr(demo, "_ROUNDS", 1)
    with Server(tmp_path, "--device", "numpy", env={"PYTHONPATH": path}) as server:
        shown = run("demo", "--seconds", 0, "--url", server.url)
    assert "leaving out demo-1-private" in shown.err
    assert "demo-1-secure" in shown.out.partition("SESSION")[2]


def test_a_deleted_session_does_not_end_the_others(run, client, monkeypatch):
    race = demo._race

    async def deleting_lion(session, *rest):
        if session.name.endswith("lion"):
            await session.delete()
        await race(session, *rest)

    monkeypatch.setattr(demo, "_race", deleting_lion)
    monkeypatch.setattr(demo, "_RACE", {name: demo._RACE[name] for name in ("lion", "sgd")})
    monkeypatch.setattr(demo, "_STEPS", 5)
    monkeypatch.setattr(demo, "_ROUNDS", 1)
    table = run("demo", "--seconds", 0).out.partition("SESSION")[2]
    assert "lion" not in table
    sgd = table.splitlines()[-1]
    assert client.session(sgd.split()[0]).status()["step"] == 5
