"""The privacy budget, the noise that is found for it, and adaptive clipping."""

import asyncio
import math
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gradwire
from gradwire_workers.commands import verbs
from gradwire_workers.federation import accounting, privacy
from tests.support.fleets import direct, synchronously, until
from tests.support.machine import Machine
from tests.support.processes import Redis
from tests.workers.federation.test_privacy import exact_epsilon, one_round
from tests.workers.federation.test_sampling import SECRET, empty_round, pld_epsilon

pytest.importorskip("dp_accounting")

# Three rounds at this noise cost 3.7, and four 4.4.
BUDGET = {"clip_norm": 1, "noise_multiplier": 2, "max_epsilon": 4}


def test_the_budget_ends_the_loop_before_the_round_that_would_pass_it(federate):
    session = federate({"w": [0]}, quorum=2, privacy=BUDGET)
    with ThreadPoolExecutor(2) as pool:
        taken = pool.map(lambda site: [round.submit({"w": [1]}) for round in session.rounds(site)], "ab")
        assert list(taken) == [[True] * 3] * 2
    assert exact_epsilon([2] * 3, 1e-5) < 4 < exact_epsilon([2] * 4, 1e-5)
    with pytest.raises(gradwire.BudgetSpent):
        one_round(session)
    session.configure(
        federation={"privacy": {"noise_multiplier": 20}}
    )  # More noise makes a round affordable.
    one_round(session)


def test_nothing_loosens_a_budget(client, name, tmp_path):
    loose = BUDGET | {"max_epsilon": 100}
    session = client.create(
        name, parameters={"w": [0]}, federation={"quorum": 1, "privacy": loose}, keep={"last": 9}
    )
    generous = session.checkpoint()
    session.backup(tmp_path / "generous")
    one_round(session)
    session.configure(federation={"privacy": {"max_epsilon": 4}})
    early = session.checkpoint()
    session.backup(tmp_path / "early")
    one_round(session), one_round(session)

    for change in ({"max_epsilon": 4.1}, {"max_epsilon": None}, {"delta": 1e-3}, None):
        with pytest.raises(gradwire.Conflict, match="privacy"):
            session.configure(federation={"privacy": change})
        for version in (None, 0):
            with pytest.raises(gradwire.Conflict, match="privacy"):
                session.fork(f"{name}-fork", federation={"privacy": change}, version=version)
    with pytest.raises(gradwire.Conflict, match="never raised"):
        client.restore(name, generous, if_exists="replace")
    with pytest.raises(gradwire.Conflict, match="never raised"):
        client.restore_backup(name, tmp_path / "generous", if_exists="replace")

    goings_back = [
        lambda: session.fork(f"{name}-fork", version=0),
        lambda: session.rewind(1) and session,
        lambda: client.restore(name, early, if_exists="replace"),
        lambda: client.restore_backup(name, tmp_path / "early", if_exists="replace"),
    ]
    for go_back in goings_back:
        with pytest.raises(gradwire.BudgetSpent):
            one_round(go_back())


def test_noise_cannot_be_lowered_past_the_budget(federate):
    session = federate({"w": [0]}, quorum=1, privacy=BUDGET)
    for noise in (0, 1):
        with pytest.raises(gradwire.BudgetSpent):
            session.configure(federation={"privacy": {"noise_multiplier": noise}})
    assert session.configure(federation={"privacy": {"noise_multiplier": 1.5}})["privacy"]["max_epsilon"] == 4


def test_a_round_whose_clock_runs_does_not_close_past_a_lowered_budget():
    machine = Machine({"w": [0]}, federation=SECRET | {"privacy": BUDGET})
    machine.write("open")
    assert verbs.due(machine.session, math.inf).verb == "close"
    machine.write("configure", {"federation": {"privacy": {"max_epsilon": 0.01}}})
    assert verbs.due(machine.session, math.inf) is None


def test_the_server_finds_the_noise_for_so_many_rounds(federate, client, name):
    plan = {"clip_norm": 1, "max_epsilon": 3, "rounds": 4}
    session = federate({"w": [0]}, quorum=1, privacy=plan)
    noise = session.status()["privacy"]["noise_multiplier"]
    assert 2.99 < exact_epsilon([noise] * 4, 1e-5) <= 3
    one_round(session), one_round(session)
    assert (
        client.restore(f"{name}-copy", session.checkpoint()).status()["privacy"]["noise_multiplier"] == noise
    )
    client.create(name, federation={"quorum": 1, "privacy": plan}, if_exists="keep")
    later = session.configure(federation={"privacy": {"rounds": 7}})["privacy"]["noise_multiplier"]
    assert 2.99 < exact_epsilon([noise] * 2 + [later] * 5, 1e-5) <= 3
    assert sum(round.submit({"w": [1]}) for round in session.rounds("a")) == 5


def test_the_noise_that_is_found_counts_on_sampling():
    machine = Machine(
        {"w": [0]}, federation=SECRET | {"privacy": {"clip_norm": 1, "max_epsilon": 2, "rounds": 5}}
    )
    assert 1.99 < pld_epsilon((0.25, machine.session.found_noise, 5)) <= 2
    for _ in range(4):
        empty_round(machine)
    with pytest.raises(gradwire.BudgetSpent):  # Charged in full, the last round would cost too much.
        machine.write("round", {"cohort": ["c00"]})
    empty_round(machine)
    assert machine.read("status")["privacy"]["budget_spent"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"noise_multiplier": 1}, "clip_norm is required"),
        ({"clip_norm": 1}, "either noise_multiplier"),
        ({"clip_norm": 1, "noise_multiplier": 1, "rounds": 3, "max_epsilon": 1}, "either noise_multiplier"),
        ({"clip_norm": 1, "rounds": 3}, "needs max_epsilon"),
        ({"clip_norm": 1, "noise_multiplier": 2, "adaptive_clip": {"count_noise": 1}}, "above half"),
    ],
)
def test_privacy_settings_that_do_not_fit_together_are_refused(given, message):
    with pytest.raises(gradwire.Invalid, match=message):
        Machine({"w": [0]}, federation={"quorum": 1, "privacy": given})


def adaptive(size, clients, noise, **options):
    private = {"clip_norm": 1, "noise_multiplier": noise, "adaptive_clip": options or True}
    return Machine({"w": np.zeros(size)}, federation={"quorum": clients, "privacy": private})


def test_the_clip_norm_follows_the_paper_s_update_to_the_quantile(monkeypatch):
    monkeypatch.setattr(privacy, "normal", np.zeros)
    machine = adaptive(1, 5, 1, quantile=0.6, lr=0.5)
    norms = np.array([2, 4, 8, 16, 32])
    expected = 1
    for _ in range(40):
        before = machine.w[0]
        for client, norm in enumerate(norms):
            machine.contribute(client, [before + norm])
        assert machine.w[0] - before == pytest.approx(np.minimum(norms, expected).mean())
        expected *= math.exp(-0.5 * ((norms <= expected).mean() - 0.6))
        assert machine.read("status")["privacy"]["clip_norm"] == pytest.approx(expected)
    assert 8 <= expected < 16
    assert (
        machine.write("configure", {"federation": {"privacy": {"clip_norm": 3}}}).session.adapted_clip_norm
        is None
    )


def test_the_noise_on_the_sum_and_on_the_count_together_cost_what_is_charged():
    machine = adaptive(200, 1, 3, count_noise=2, lr=0.01)
    on_sum = []
    on_count = []
    for _ in range(1500):
        before = np.array(machine.w)
        norm = machine.session.adapted_clip_norm or 1
        machine.contribute("a", before)
        machine.log.clear()
        on_sum.append((machine.w - before) / norm)
        on_count.append(-math.log(machine.session.adapted_clip_norm / norm) / 0.01)
    assert abs(np.mean(on_count)) < 0.35  # A delta of zero counts neither way.
    assert np.std(on_count) == pytest.approx(2, rel=0.12)
    # One client moves the sum by a norm, and the count by a half.
    assert (np.std(on_sum) ** -2 + (2 * 2) ** -2) ** -0.5 == pytest.approx(3, rel=0.005)
    assert machine.session.spent == {"3.0": 1500}


def test_an_adapted_norm_is_in_the_checkpoint(federate, client, name):
    session = federate(
        {"w": [0]}, quorum=1, privacy={"clip_norm": 9, "noise_multiplier": 1, "adaptive_clip": True}
    )
    one_round(session)
    norm = session.status()["privacy"]["clip_norm"]
    assert client.restore(f"{name}-copy", session.checkpoint()).status()["privacy"]["clip_norm"] == norm != 9
    assert session.history()[-1]["clip_norm"] == 9


@synchronously
async def test_accounting_holds_up_no_other_session(tmp_path, monkeypatch):
    started = threading.Event()
    may_finish = threading.Event()

    def slow(*_):
        started.set()
        assert may_finish.wait(60)
        return 1.0

    monkeypatch.setattr(accounting, "_of_gaussian", slow)
    with Redis(tmp_path) as redis:
        async with direct(redis.url) as caller:
            federation = {"quorum": 1, "privacy": BUDGET}
            private = asyncio.create_task(caller.call("create", "private", {"federation": federation}))
            await until(started.is_set)
            await caller.create("other")
            assert (await caller.step("other")).fields["version"] == 1
            may_finish.set()
            assert (await private).status == 201
