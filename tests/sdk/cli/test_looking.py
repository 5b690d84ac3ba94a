import csv
import io
from datetime import datetime

import pytest

MARKUP = "[bold]a[/bold] [/oops] :smile: 模型 " + "x" * 120


def test_ls_shows_whole_names_as_text(run, client, name):
    for suffix in ("-b", MARKUP):
        client.create(f"ls-{name}{suffix}", optimizer={"name": "adam"}, parameters={"w": [0.0] * 1234})
    head, first, second = run("ls", f"ls-{name}").out.splitlines()
    assert head.split() == ["NAME", "OPTIMIZER", "FEDERATION", "VERSION", "PARAMETERS", "SIZE", "UPDATED"]
    assert first.split()[:4] == [f"ls-{name}-b", "adam", "0", "1,234"]
    assert second.startswith(f"ls-{name}{MARKUP}  adam")
    assert second.index("adam") + 2 == first.index("adam")  # each of the two ideographs is two cells wide
    assert [s["name"] for s in run("ls", f"ls-{name}-", "--json").json()] == [f"ls-{name}-b"]
    assert run("ls", "nothing has this name").out == ""
    assert run("ls", "nothing has this name", "--json").json() == []


def test_show_passes_no_control_codes(run, client, name):
    session = client.create(name, federation={"quorum": 2}, parameters={"a\x1b[2J\nb": [[1, 2, 3]]})
    session.submit(deltas={"a\x1b[2J\nb": [[1, 1, 1]]}, client="x\x1b]0;title\x07", base_version=0)
    shown = run("show", name).out
    assert all(line.isprintable() for line in shown.split("\n"))
    assert shown.splitlines()[-1].split() == [r"a\x1b[2J\nb", "float64", "[1,3]", "parameter"]
    assert "received=1 quorum=2" in shown
    assert run("show", name, "--json").json() == session.status()


def test_history_as_csv_keeps_every_digit(run, session):
    session.step({"w": [3, 4]}, metrics={"loss": -1 / 3, "lr": 7})
    session.step({"w": [0, 1]}, metrics={'a,"b"': 1e-300})
    _, first, second = csv.DictReader(io.StringIO(run("history", session.name).out))
    assert (first["version"], first["lr"], first["gradient_norm"]) == ("1", "0.5", "5.0")
    assert (float(first["metrics.loss"]), first["metrics.lr"], second["metrics.loss"]) == (-1 / 3, "7.0", "")
    assert second['metrics.a,"b"'] == "1e-300"
    records = run("history", session.name, "--after", 1, "--json").json()
    assert [record["version"] for record in records] == [2]
    assert datetime.fromisoformat(second["time"]).timestamp() == pytest.approx(records[0]["time"], abs=2e-3)


@pytest.mark.parametrize("delimiter", ",;\t")
def test_history_holds_no_formula(run, client, name, delimiter):
    texts = ["=1+1", "+1", "-1+1", "@SUM(1)", "\t=1", "\r=1", "a;=1+1", "a,=1+1", 'a";=1', "a\n=1"]
    session = client.create(name, federation={"quorum": len(texts)}, parameters={"w": [1]})
    for text in texts:
        session.submit(deltas={"w": [1]}, client=text, base_version=0, metrics=dict.fromkeys(texts, 1))
    session.parameters(after=0)
    rows = list(csv.reader(io.StringIO(run("history", name).out), delimiter=delimiter))
    assert len(rows) == 3
    assert "metrics.=1+1" in "".join(rows[0])
    assert "@SUM(1)" in "".join(rows[2])
    assert not [cell for row in rows for cell in row if cell.lstrip().startswith(("=", "+", "-", "@"))]


def test_workers(run, client):
    (worker,) = client.workers()
    assert run("workers").out.splitlines()[1].split()[:2] == [worker["id"], worker["device"]]
    assert run("workers", "--json").json()[0]["memory_bytes"] == worker["memory_bytes"]


def test_a_study_s_records(run, client, name):
    session = client.create(name, parameters={"w": 0}, federation={"quorum": 1})
    run("token", name, "=a", "--weight", "3")
    session.evaluate({"accuracy": 0.5}, version=0, client="=a", weight=2)
    (row,) = csv.DictReader(run("evaluations", name).out.splitlines())
    assert (row["client"], row["weight"], row["metrics.accuracy"]) == ("'=a", "2.0", "0.5")
    (row,) = csv.DictReader(run("history", name).out.splitlines())
    assert row["evaluation.accuracy"] == "0.5"
    assert "weight=3" in run("events", name).out.splitlines()[-1]
