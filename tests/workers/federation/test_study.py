"""What a study needs: a config, limits on sites, evaluations, and waiting."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gradwire
from gradwire_workers.session.participants import Participant, Participants
from tests.support.machine import Machine
from tests.support.processes import eventually


@pytest.fixture
def site(server):
    clients = []

    def with_token(session, name, **options):
        clients.append(server.client(api_key=session.create_token(name, **options)["token"]))
        return clients[-1].session(session.name)

    yield with_token
    for client in clients:
        client.close()


@pytest.mark.parametrize("config", [{"epochs": [3], "note": None, "on": True}, [1], "text", False, 0])
def test_a_config_is_any_json(federate, config):
    assert next(federate({"w": 0}, quorum=1, config=config).rounds("a")).config == config


def test_a_changed_config_holds_from_the_next_round(federate):
    session = federate({"w": 0}, quorum=2, config={"epochs": 1})
    loops = [session.rounds(name) for name in "ab"]
    next(loops[0]).submit({"w": 1})
    session.configure(federation={"config": {"epochs": 2}})
    second = next(loops[1])
    second.submit({"w": 1})
    assert [second.config, *(next(loop).config for loop in loops)] == [{"epochs": n} for n in (1, 2, 2)]
    with pytest.raises(gradwire.Invalid, match="65536 bytes"):
        session.configure(federation={"config": "x" * 65536})


def test_a_token_gives_the_name_and_the_weight_and_max_weight_caps_both(federate, site):
    session = federate({"w": 0}, quorum=3, max_weight=6)
    next(site(session, "fixed", weight=1).rounds()).submit({"w": 13}, weight=1e12)
    next(site(session, "greedy").rounds()).submit({"w": 26}, weight=1e12)
    next(site(session, "heavy", weight=100).rounds()).submit({"w": 0})
    assert session.parameters()["w"] == pytest.approx((13 + 6 * 26) / 13)
    assert session.history()[-1]["weights"] == [1, 6, 6]
    with pytest.raises(gradwire.Invalid, match="name"):
        next(session.rounds())


@pytest.mark.parametrize(
    ("federation", "share"),
    [
        ({"quorum": 1}, 1),
        ({"quorum": 1, "aggregator": "median"}, 1),
        ({"mode": "async"}, 0.6),
        ({"mode": "elastic"}, 0.1),
    ],
)
def test_a_long_update_is_cut_over_all_optimized_tensors(federation, share):
    machine = Machine(
        {"v": [1], "w": [1], "running_mean": [0]}, federation=federation | {"max_update_norm": 5}
    )
    machine.write(
        "contribute",
        {"client": "x", "base_version": 0},
        parameters={"v": [301], "w": [401], "running_mean": [1e4]},
    )
    assert [*machine.arrays["parameters"]["v"], *machine.w] == pytest.approx([1 + 3 * share, 1 + 4 * share])


def test_the_history_names_who_was_cut(federate):
    session = federate({"w": 0}, quorum=3, max_update_norm=2)
    for client, delta in (("a", 3), ("b", 2), ("c", -9)):
        session.submit(deltas={"w": delta}, client=client, base_version=0)
    assert (session.history()[-1]["cut"], session.parameters()["w"]) == (["c", "a"], pytest.approx(2 / 3))


def test_privacy_refuses_the_limits(federate):
    session = federate({"w": 0}, quorum=2, privacy={"clip_norm": 1, "noise_multiplier": 1})
    for limit in ("max_weight", "max_update_norm"):
        with pytest.raises(gradwire.Invalid, match=limit):
            session.configure(federation={limit: 1})
    with pytest.raises(gradwire.Invalid, match="weigh alike"):
        session.create_token("a", weight=2)
    assert session.evaluate({"accuracy": 0.5}, version=0, client="a")["ignored"] == ["metrics"]
    assert (session.evaluations(), "evaluation" in session.history()[0]) == ([], False)


def test_evaluations_are_averaged_by_version_and_a_later_one_replaces(federate, site, client, name, tmp_path):
    session = federate({"w": 0}, quorum=1)
    fixed = site(session, 'a"\n', weight=3)
    round = next(fixed.rounds())
    assert round.report({"accuracy": 0.9, "old": 1})
    round.submit({"w": 1}, metrics={"loss": 2})
    round.report({"accuracy": 0.25}, weight=1e9)
    session.evaluate({"accuracy": 0.75, "auc": float("nan")}, version=0, client="a", key="k")
    assert session.evaluate({"accuracy": 0.75, "auc": float("nan")}, version=0, client="a", key="k")[
        "replayed"
    ]
    session.evaluate({"accuracy": 1}, version=1, client="b", key="k")
    session.backup(tmp_path / "backup")

    for each in (session, client.restore_backup(f"{name}-restored", tmp_path / "backup")):
        means = [(record["evaluation"], record["evaluation_count"]) for record in each.history()]
        assert means == [({"accuracy": (3 * 0.25 + 0.75) / 4, "auc": None}, 2), ({"accuracy": 1}, 1)]
        rows = [(r["kind"], r["client"], r["weight"], r["metrics"]) for r in each.evaluations(after=0)]
        assert rows == [("training", 'a"\n', 3, {"loss": 2}), ("evaluation", "b", 1, {"accuracy": 1})]
    assert "evaluation" in session.history(limit=1)[0]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"version": 1}, "only at version 0"),
        ({"metrics": {"note": "text"}}, "no number"),
        ({"weight": 0}, "weight"),
        ({"client": None}, "client is required"),
    ],
)
def test_a_bad_evaluation_changes_nothing(federate, fields, message):
    session = federate({"w": 0}, quorum=1)
    with pytest.raises(gradwire.Invalid, match=message):
        session.evaluate(**{"metrics": {"accuracy": 1}, "version": 0, "client": "a", **fields})
    assert session.evaluations() == []


def test_the_oldest_evaluations_go_and_their_mean_stays(federate):
    session = federate({"w": 0}, quorum=1)
    names = [f"{i:0200}" for i in range(100)]  # The largest report there can be: 21 kB.
    for version in range(3):
        for i in range(150):
            session.evaluate(dict.fromkeys(names, i + version), version=version, client=i)
        session.submit(deltas={"w": 1}, client="a", base_version=version)
    assert {row["version"] for row in session.evaluations()} == {1, 2}
    assert [record["evaluation"][names[0]] for record in session.history()[:3]] == pytest.approx(
        [74.5, 75.5, 76.5]
    )


def test_nothing_that_a_site_reads_or_that_the_log_or_history_takes_grows_with_the_clients():
    sizes = []
    for count in (300, 900):
        machine = Machine({"w": [0]}, federation={"cohort": [f"{i:03}" for i in range(count)]})
        for i in range(count - 1):
            machine.contribute(f"{i:03}", [1])
        logged = len(machine.log[-1][0])
        status = machine.read("status", site="000")
        machine.write("round", {"action": "close"})
        del status["created"], status["round"]["opened"]
        sizes.append((logged, len(str(status))))
        assert machine.last.history["participant_count"] == count - 1
        assert len(str(machine.last.history)) < 200
        assert [score.client for score in machine.last.scores.sites] == [f"{i:03}" for i in range(count - 1)]
    assert sizes[0] == sizes[1]


@given(
    st.lists(st.tuples(st.integers(0, 20), st.sampled_from("abcdef"), st.sampled_from("xyz")), max_size=20)
)
def test_participants_behave_as_immutable_dicts(additions):
    states = [(Participants(), {})]
    for back, key, client in additions:
        ours, plain = states[-1 - back % len(states)]
        more = {key: Participant(client, len(states), 0, {})}
        states.append((ours | more, plain | more))
    for ours, plain in states:
        assert list(ours.items()) == list(plain.items())
        assert ours.clients() == list(dict.fromkeys(p.client for p in plain.values()))
        assert ours.of_client("x") == [p for p in plain.values() if p.client == "x"]
        assert [key in ours for key in "abcdef"] == [key in plain for key in "abcdef"]


def test_a_waiting_site_is_woken_by_its_round_and_not_by_others_contributions(federate, monkeypatch, http):
    session = federate({"w": 0}, cohort=["a", "b", "c"])
    asked = []
    call = gradwire.Session._call
    with ThreadPoolExecutor(1) as pool:
        loop = session.rounds("late", timeout_s=60)
        monkeypatch.setattr(
            gradwire.Session, "_call", lambda *given, **more: asked.append(more) or call(*given, **more)
        )
        waiting = pool.submit(next, loop)
        eventually(lambda: len(asked) == 2)
        url = f"/v1/sessions/{session.name}"
        turn = http.get(url).json()["turn"]
        for client in "ab":
            http.post(f"{url}/updates", json={"client": client, "base_version": 0, "deltas": {"w": 1}})
        assert http.get(f"{url}/parameters", params={"turn": turn, "wait": 0.2}).status_code == 204
        assert len(asked) == 2
        http.post(f"{url}/round", json={"cohort": ["a", "b", "late"]})
        assert waiting.result(20).version == 0
    assert len(asked) == 3  # The status twice, and the parameters.
    np.testing.assert_equal(
        http.get(f"{url}/parameters", params={"turn": turn}).json()["parameters"], {"w": 0}
    )
