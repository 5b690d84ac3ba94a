"""Who may contribute, when a round closes, and what may change while it is open."""

import numpy as np
import pytest

from gradwire import codec, errors


def send(session, client, value, version=0, **fields):
    return session.submit(parameters={"w": [value]}, client=client, base_version=version, **fields)


def w(session):
    return session.parameters()["w"].item()


def test_a_round_closes_at_its_quorum_and_is_recorded(federate, client):
    session = federate({"w": [0]}, quorum=2)
    first = send(session, "a", 4, metrics={"loss": 1, "only_a": 7})
    assert first.info == {"version": 0, "step": 0, "received": 1, "quorum": 2}
    assert send(session, "b", 8, weight=3, metrics={"loss": 5}).version == 1
    assert w(session) == 7
    record = session.history()[-1]
    assert record["metrics"] == {"loss": 4, "only_a": 7}
    assert (record["participants"], record["weights"], record["staleness"]) == (["a", "b"], [1, 3], [0, 0])
    send(session, "b", 1, version=1)
    status = session.status()
    assert (status["round"]["number"], status["round"]["clients"]) == (2, ["b"])
    assert status["round"]["missing"] == ["a"]
    assert (status["mode"], status["optimizer"]) == ("rounds", "fedavg")
    assert {s["name"]: s["mode"] for s in client.sessions(search=session.name)}[session.name] == "rounds"


def test_second_late_and_early_contributions_are_told_apart(federate):
    session = federate({"w": [0]}, quorum=2)
    send(session, "a", 1)
    with pytest.raises(errors.AlreadyContributed):
        send(session, "a", 9)
    send(session, "b", 3)
    for version in (0, 2):
        with pytest.raises(errors.Stale) as late:
            send(session, "c", 9, version)
        assert late.value.version == 1
    assert (w(session), session.status()["round"]["received"]) == (2, 0)


def test_the_deadline_closes_a_round_only_once_enough_are_in(federate):
    session = federate({"w": [0]}, quorum=5, min_clients=2, deadline_s=0.05)
    send(session, "a", 1)
    with pytest.raises(TimeoutError):
        session.parameters(after=0, timeout_s=0.3)
    assert send(session, "b", 3).version == 1
    session.configure(federation={"min_clients": 1, "deadline_s": 3600})
    send(session, "a", 10, version=1)
    open_round = session.status()["round"]
    assert open_round["deadline"] == open_round["opened"] + 3600
    session.configure(federation={"deadline_s": 1.0})
    assert session.parameters(after=1, timeout_s=60)["w"] == [10]


def test_closing_and_abandoning_by_hand(federate):
    session = federate({"w": [0]})
    with pytest.raises(errors.Conflict, match="0 contribution"):
        session.close_round()
    for client in "ab":
        send(session, client, 100)
        assert session.abandon_round() == 0
    assert [record["participants"] for record in session.history()[0]["abandoned"]] == [["a"], ["b"]]
    send(session, "a", 5)
    assert session.close_round(key="close") == 1
    send(session, "a", 6, version=1)
    assert session.close_round(key="close") == 1
    with pytest.raises(errors.Stale):
        session.close_round(base_version=0)
    assert (w(session), session.status()["round"]["clients"]) == (5, ["a"])


@pytest.mark.parametrize("steering", [{"action": "close"}, {"action": "abandon"}, {"cohort": ["a"]}])
def test_steering_for_a_replaced_session_spares_the_new_one(federate, http, steering):
    old = federate({"w": [0]})
    old_id = old.status()["id"]
    old.delete()
    session = federate({"w": [0]})
    send(session, "a", 1)
    before = session.status()
    path = f"/v1/sessions/{session.name}/round"
    refusal = http.post(path, json=steering | {"session_id": old_id})
    assert (refusal.status_code, refusal.json()["code"]) == (409, "stale")
    assert session.status() == before
    http.post(path, json=steering | {"session_id": before["id"]}).raise_for_status()
    assert session.status()["round"]["received"] == 0


def test_a_cohort_lasts_one_round_and_closes_it_when_all_are_in(federate):
    session = federate({"w": [0]}, quorum=10, cohort=[])
    with pytest.raises(errors.NotInCohort):
        send(session, "a", 1)
    session.set_cohort(["a", "b", "c"])
    send(session, "b", 2)
    assert session.status()["round"]["missing"] == ["a", "c"]
    with pytest.raises(errors.Conflict, match="'b' has contributed"):
        session.set_cohort(["a"])
    send(session, "a", 4)
    assert session.set_cohort(["a", "b"]) == 1
    assert (w(session), session.status()["round"]["cohort"]) == (3, [])


def test_an_open_round_holds_the_model_and_its_own_arithmetic_still(federate):
    session = federate({"w": [0]}, quorum=3)
    send(session, "a", 2)
    for change in (
        lambda: session.step({"w": [1]}),
        lambda: session.set_parameters({"w": [1]}),
        lambda: session.configure(federation={"aggregator": "median"}),
        lambda: session.configure(federation={"mode": "async"}),
        lambda: session.configure(federation=None),
    ):
        with pytest.raises(errors.Conflict, match="close or abandon"):
            change()
    session.configure(optimizer={"lr": 0.5}, federation={"quorum": 1})
    assert w(session) == 1
    assert session.configure(federation={"mode": "async"})["settings"]["federation"]["alpha"] == 0.6


def test_forks_and_checkpoints_leave_the_open_round_behind(federate, client, name):
    session = federate({"w": [0]}, quorum=2)
    send(session, "a", 123)
    assert set(codec.decode(session.checkpoint())[1]) == {"w"}
    fork = session.fork(f"{name}-fork", federation={"quorum": 1})
    send(fork, "a", 5)
    assert (w(fork), session.status()["round"]["clients"]) == (5, ["a"])


def test_each_client_has_its_own_idempotency_keys(federate):
    session = federate({"w": [0]}, quorum=3)
    assert not send(session, "a", 1, key="round-3").replayed
    assert not send(session, "b", 2, key="round-3").replayed
    assert send(session, "a", 1, key="round-3").replayed
    with pytest.raises(errors.KeyReused):
        send(session, "a", 7, key="round-3")
    send(session, "c", 6, key="round-3")
    again = send(session, "b", 2, key="round-3")
    assert (again.replayed, again.version, w(session)) == (True, 1, 3)


def test_a_token_contributes_only_as_its_client(federate, server):
    session = federate({"w": [0]}, quorum=3)
    send(session, "b", 1, key="k")
    with server.client(api_key=session.create_token("a")["token"]) as participant:
        own = participant.session(session.name)
        with pytest.raises(errors.Forbidden):
            send(own, "b", 1, key="k")
        send(own, None, 1, key="k")
        with pytest.raises(errors.Forbidden):
            own.close_round()
    assert session.status()["round"]["clients"] == ["b", "a"]


def test_the_first_contribution_may_bring_the_model(federate):
    session = federate(None, quorum=2)
    send(session, "a", 2)
    assert (session.parameters().version, w(session)) == (0, 2)
    send(session, "b", 4)
    assert w(session) == 3


def test_a_round_that_overflows_is_abandoned_and_the_next_one_works(federate):
    zero = np.float16([0])
    deltas = np.float16([1000])
    session = federate({"v": zero, "w": zero + 65000}, {"name": "fedavgm"}, quorum=2)
    clean = session.fork(f"{session.name}-clean")
    for sender in "ab":
        assert session.submit(deltas={"v": zero + 1, "w": deltas}, client=sender, base_version=0).version == 0
    status = session.status()["round"]
    assert (status["received"], status["last_abandoned"]["participants"]) == (0, ["a", "b"])
    assert "'w'" in session.history()[0]["abandoned"][0]["reason"]
    for target in (session, clean):
        for sender in "ab":
            target.submit(deltas={"v": zero + 1, "w": zero + 1}, client=sender, base_version=0)
    assert session.parameters().version == 1
    np.testing.assert_equal(*(codec.decode(s.checkpoint())[1] for s in (session, clean)))


GOOD = {"client": "b", "base_version": 0, "deltas": {"w": [1, 1]}, "buffers": {"bn.running_var": [1]}}


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ({"client": None}, "client is required"),
        ({"base_version": None}, "base_version is required"),
        ({"weight": 0}, "weight"),
        ({"weight": True}, "weight"),
        ({"wieght": 2}, "did you mean 'weight'"),
        ({"deltas": {}}, "this has none"),
        ({"gradients": {"w": [1, 1]}}, "deltas and gradients"),
        ({"deltas": {"x": [1, 1]}}, "unknown tensor 'x'"),
        ({"deltas": {"w": [1, 1, 1]}}, "shape [3]"),
        ({"deltas": {"w": [1, 1e300]}}, "too large for float32"),
        ({"deltas": {"w": [1, 1], "bn.running_var": [1]}}, "send its value in `buffers`"),
        ({"buffers": {"w": [1, 1]}}, "is no buffer"),
        ({"deltas": {"w": [1, 1e30]}}, "client 'b' has diverged"),
        ({"scales": {"w": [1e30]}}, "client 'b' has diverged"),
        ({"scales": {"b": [1]}}, "no delta"),
        ({"scales": {"w": [1, 2]}}, "shape [2], not [1]"),
        ({"scales": {"w": [1e38]}}, "too large"),
        ({"scales": {"w": [1]}, "deltas": {"w": [1, 200]}}, "not exact as int8"),
    ],
)
def test_a_bad_contribution_names_its_fault_and_changes_nothing(federate, http, change, says):
    model = {"w": [0, 0], "b": [0], "bn.running_var": [1]}
    session = federate({name: np.float32(value) for name, value in model.items()}, quorum=2)
    path = f"/v1/sessions/{session.name}/updates"
    http.post(path, json=GOOD | {"client": "a"}).raise_for_status()
    refusal = http.post(path, json=GOOD | change)
    assert (refusal.status_code, says in refusal.json()["detail"]) == (422, True), refusal.text
    assert http.post(path, json=GOOD).json()["version"] == 1
    assert session.parameters()["w"].tolist() == [1, 1]


@pytest.mark.parametrize("kind", ["parameters", "deltas", "gradients"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_one_client_cannot_poison_the_model(federate, kind, value):
    session = federate({"w": [0, 0]}, quorum=1)
    with pytest.raises(errors.NotFinite, match=r"index \[1\]"):
        session.submit(**{kind: {"w": [0, value]}}, client="a", base_version=0)
    assert session.status()["round"]["received"] == 0


@pytest.mark.parametrize(
    ("federation", "says"),
    [
        ({"qourum": 2}, "did you mean 'quorum'"),
        ({"quorum": 2, "min_clients": 3}, "above the quorum"),
        ({"alpha": 0.5}, "setting of async and elastic"),
        ({"mode": "async", "quorum": 2}, "means nothing to async"),
        ({"mode": "async", "privacy": {"clip_norm": 1, "noise_multiplier": 1}}, "means nothing to async"),
        ({"aggregator": "median"}, "quorum is required"),
        ({"quorum": 4, "aggregator": {"name": "median", "trim": 0.1}}, "setting of trimmed_mean"),
        ({"quorum": 4, "aggregator": {"name": "krum", "attackers": 1}}, "at least 5"),
        ({"quorum": 6, "aggregator": {"name": "bulyan", "attackers": 1}}, "at least 7"),
        ({"quorum": 5, "aggregator": "krum", "cohort": ["a"]}, "needs at least 5"),
        ({"quorum": 3, "aggregator": "median", "privacy": {"clip_norm": 1, "noise_multiplier": 1}}, "mean"),
    ],
)
def test_settings_that_do_not_fit_together_are_refused(federate, federation, says):
    with pytest.raises(errors.Invalid, match=says):
        federate({"w": [0]}, **federation)


def test_a_median_that_could_not_fit_in_memory_is_refused_at_creation(federate):
    model = {"w": np.zeros(4_000_000, np.float32)}
    with pytest.raises(errors.NoRoom):
        federate(model, quorum=100_000, aggregator="median")
    federate(model, quorum=100_000).delete()


def test_a_plain_session_takes_no_contributions(client, name):
    session = client.create(name, optimizer={"name": "sgd"}, parameters={"w": [0]})
    with pytest.raises(errors.Conflict, match="not federated"):
        send(session, "a", 1)
