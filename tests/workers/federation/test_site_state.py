"""`round.state`, and SCAFFOLD on it."""

import numpy as np
import pytest

import gradwire

GRADIENTS = {"a": lambda w: 1 * (w - 0), "b": lambda w: 3 * (w - 4)}
LR = 0.05
STEPS = 20


def counting(loop):
    """Takes a round, and counts it in the state."""
    round = next(loop)
    before = int(round.state.get("count", 0))
    round.state["count"] = np.array(before + 1)
    return round, before


@pytest.mark.parametrize("restarts", [False, True])
def test_a_change_counts_only_if_its_contribution_was_applied(federate, tmp_path, restarts):
    session = federate({"w": 0}, quorum=2)
    lasting = session.rounds("a")

    def turn():
        return counting(session.rounds("a", state_dir=tmp_path) if restarts else lasting)

    def other(client="b"):
        session.submit(deltas={"w": 1}, client=client, base_version=session.status()["version"])

    round, _ = turn()
    round.submit({"w": 1})
    other()
    round, before = turn()
    assert before == 1
    round.submit({"w": 1})
    session.abandon_round()
    round, before = turn()
    assert before == 1
    other("b"), other("c")
    assert round.submit({"w": 1}) is False
    round, before = turn()
    assert before == 1
    round.submit({"w": 1})
    other()
    assert turn()[1] == 2
    assert len([path for path in tmp_path.rglob("*") if path.is_file()]) == restarts


def test_in_a_buffer_a_waiting_change_shows_until_it_is_dropped(federate):
    session = federate({"w": 0}, mode="buffered", quorum=3)
    loop = session.rounds("a")
    seen = []
    for step in range(7):
        if step == 5:
            session.abandon_round()
        round, before = counting(loop)
        seen.append(before)
        round.submit({"w": 1})
    assert seen == [0, 1, 2, 3, 4, 3, 4]


def test_a_lost_state_is_reported_and_a_replaced_session_starts_afresh(federate, client, tmp_path, caplog):
    session = federate({"w": 0}, mode="async")
    counting(session.rounds("a", state_dir=tmp_path))[0].submit({"w": 1})
    assert counting(session.rounds("b", state_dir=tmp_path))[1] == 0
    assert "state_dir" not in caplog.text
    assert counting(session.rounds("a"))[1] == 0
    assert "state_dir" in caplog.text
    client.create(session.name, parameters={"w": 0}, federation={"mode": "async"}, if_exists="replace")
    round, before = counting(session.rounds("a", state_dir=tmp_path))
    assert before == 0
    round.state = [1]
    with pytest.raises(gradwire.Invalid, match="mapping"):
        round.submit({"w": 1})


def scaffold(round, gradient, share):
    start = w = round.parameters["w"]
    shared = round.parameters["control/w"]
    own = round.state.get("own", 0.0)
    for _ in range(STEPS):
        w = w - LR * (gradient(w) - own + shared)
    round.state["own"] = own - shared + (start - w) / (STEPS * LR)
    round.submit({"w": w, "control/w": shared + share * (round.state["own"] - own)})


@pytest.mark.parametrize(
    "settings",
    [{}, {"schedule": {"name": "cosine", "steps": 200}}, {"clip": {"global_norm": 0.5}}],
    ids=["plain", "schedule", "clipping"],
)
@pytest.mark.parametrize("per_round", [2, 1])
def test_scaffold_reaches_the_joint_minimum_through_restarts_and_abandoned_rounds(
    client, name, tmp_path, settings, per_round
):
    session = client.create(
        name, parameters={"w": 0, "control/w": 0}, buffers=["control/*"], federation={"quorum": 9}, **settings
    )
    rng = np.random.default_rng(0)
    for _ in range(50 if per_round == 2 else 120):
        for site in rng.choice(list(GRADIENTS), per_round, replace=False):
            scaffold(next(session.rounds(site, state_dir=tmp_path)), GRADIENTS[site], per_round / 2)
        (session.abandon_round if rng.random() < 0.2 else session.close_round)()
    assert session.parameters()["w"] == pytest.approx(3, abs=1e-4)
