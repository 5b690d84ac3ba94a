"""Drawing cohorts, and each condition under which that lowers ε."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.stats

import gradwire
from gradwire_workers.commands import verbs
from gradwire_workers.commands.federated import sampling
from tests.support.machine import Machine
from tests.support.processes import Server
from tests.support.secure import OnMachine, Sites

POPULATION = [f"c{i:02}" for i in range(40)]
PRIVACY = {"clip_norm": 1, "noise_multiplier": 1}
SECRET = {"cohort": POPULATION, "sample": {"rate": 0.25}, "deadline_s": 600, "privacy": PRIVACY}


def secret(size=1, **federation):
    pytest.importorskip("dp_accounting")
    return Machine({"w": np.zeros(size)}, federation=SECRET | federation)


def empty_round(machine):
    machine.write("open")
    machine.pass_deadline()


def pld_epsilon(*rounds):
    """dp-accounting's own accountant, for rounds given as (rate, noise, count)."""
    accounting = pytest.importorskip("dp_accounting")
    accountant = accounting.pld.PLDAccountant()
    for rate, noise, count in rounds:
        gaussian = accounting.GaussianDpEvent(noise)
        accountant.compose(gaussian if rate == 1 else accounting.PoissonSampledDpEvent(rate, gaussian), count)
    return accountant.get_epsilon(1e-5)


def test_each_client_is_drawn_independently_at_the_rate_and_no_seed_repeats_a_draw():
    federation = secret().session.federation()
    drawn = []
    for _ in range(20_000):
        np.random.seed(0)
        cohort = set(sampling.draw(federation, POPULATION).cohort)
        drawn.append([client in cohort for client in POPULATION])
    drawn = np.array(drawn)
    # These bounds are about 6.5 standard deviations wide.
    assert abs(drawn.mean(0) - 0.25).max() < 0.02
    assert abs(np.corrcoef(drawn.T) - np.eye(40)).max() < 0.048
    assert drawn.sum(1).var() == pytest.approx(40 * 0.25 * 0.75, rel=0.07)


def test_a_count_is_drawn_evenly_and_afresh_for_each_round():
    machine = Machine({"w": [0]}, federation={"cohort": POPULATION[:8], "sample": {"count": 2}})
    times = Counter()
    for version in range(400):
        cohort = machine.read("status")["round"]["cohort"]
        with pytest.raises(gradwire.NotInCohort):
            machine.contribute(min(set(POPULATION) - set(cohort)), [1])
        for client in cohort:
            machine.contribute(client, [1])
        assert machine.session.version == version + 1
        times.update(cohort)
    assert len(times) == 8
    assert scipy.stats.chisquare(list(times.values())).pvalue > 1e-9


def test_a_count_is_drawn_from_the_live_tokens_and_the_draw_is_durable(tmp_path):
    with Server(tmp_path) as server, server.client() as client:
        session = client.create("s", parameters={"w": 0}, federation={"sample": {"count": 20}})
        for name in POPULATION[:19]:
            session.create_token(name, weight=1)
        assert session.status()["round"]["cohort"] == []
        for name in POPULATION[19:]:
            session.create_token(name, weight=1)
        for name in POPULATION[:5]:
            session.revoke_tokens(client=name)
        server.kill()
        server.start()
        cohort = session.status()["round"]["cohort"]
        assert (len(cohort), set(cohort) <= set(POPULATION[5:])) == (20, True)
        server.kill()
        server.start()
        assert session.status()["round"]["cohort"] == cohort
        assert [event["cohort"] for event in session.events() if event["type"] == "cohort_drawn"] == [cohort]


def test_the_divisor_and_the_noise_are_the_same_whoever_came():
    machine = secret(40_000, privacy={"clip_norm": 200, "noise_multiplier": 0.5}, sample={"rate": 0.9})
    for count in (0, 1, 20):
        before = np.array(machine.w)
        machine.write("open")
        for client in machine.session.draw.cohort[:count]:
            machine.contribute(client, before + 1e6)  # It is clipped to 1 in each element.
        machine.pass_deadline()
        noise = ((machine.w - before) * 36 - count) / (200 * 0.5)
        assert scipy.stats.kstest(noise, "norm").pvalue > 1e-10
    exact = secret(privacy={"clip_norm": 9, "noise_multiplier": 0}, sample={"rate": 0.9})
    exact.contribute(exact.session.draw.cohort[0], [9])
    exact.pass_deadline()
    assert exact.w == [9 / 36]


def test_a_round_closes_only_at_its_deadline():
    machine = secret(sample={"rate": 0.9})
    for client in machine.session.draw.cohort:
        machine.contribute(client, [1])
    deadline = machine.session.round.opened + 600
    assert verbs.due(machine.session, deadline - 0.001) is None
    assert verbs.due(machine.session, deadline).verb == "close"
    with pytest.raises(gradwire.Conflict, match="only at its deadline"):
        machine.write("round", {"action": "close"})


@pytest.mark.parametrize(
    ("federation", "message"),
    [
        ({"quorum": 3}, "quorum cannot be used"),
        ({"min_clients": 3}, "min_clients cannot be used"),
        ({"deadline_s": None}, "deadline_s is required"),
        ({"cohort": []}, "needs federation.cohort"),
        ({"cohort": None}, "needs federation.cohort"),
        ({"sample": {"count": 41}}, "cohort of 40"),
        ({"sample": {"count": 1, "rate": 0.5}}, "either count or rate"),
        ({"mode": "buffered"}, "setting of rounds"),
    ],
)
def test_settings_that_would_break_the_accounting_are_refused(federation, message):
    with pytest.raises(gradwire.Invalid, match=message):
        secret(**federation)


@pytest.mark.parametrize("first_request", ["status", "parameters"])
def test_anyone_of_the_population_starts_the_clock_and_nobody_else(federate, server, first_request):
    pytest.importorskip("dp_accounting")
    session = federate({"w": 0}, **SECRET | {"sample": {"rate": 1e-12}, "deadline_s": 0.3})

    def ask(client):
        with server.client(api_key=session.create_token(client)["token"]) as site:
            getattr(site.session(session.name), first_request)()

    ask("stranger")
    assert list(session.rounds("c00", until_version=0)) == []
    assert session.status()["round"]["opened"] is None
    ask("c00")
    assert session.parameters(after=0, timeout_s=60)["w"] != 0
    status = session.status()
    assert (status["privacy"]["rounds"], status["round"]["opened"]) == (1, None)


def test_sites_run_to_their_last_version_and_start_no_further_round(federate):
    pytest.importorskip("dp_accounting")
    session = federate({"w": 0}, **SECRET | {"cohort": POPULATION[:4], "deadline_s": 0.3})

    def take_part(client):
        return [round.version for round in session.rounds(client, until_version=3) if round.submit({"w": 1})]

    with ThreadPoolExecutor(4) as pool:
        versions = dict(zip(POPULATION, pool.map(take_part, POPULATION[:4]), strict=False))
    for record in session.history(after=0):
        assert set(record["participants"]) == {c for c in versions if record["version"] - 1 in versions[c]}
    status = session.status()
    assert (status["version"], status["round"]["opened"]) == (3, None)


def test_a_site_sees_the_same_whoever_else_was_drawn_or_came(monkeypatch):
    seen = []
    for cohort in (["c00"], POPULATION):
        monkeypatch.setattr(sampling, "draw", lambda *_, cohort=cohort: sampling.Draw(list(cohort), 10, 0.25))
        monkeypatch.setattr("time.time", lambda: 1e9)
        monkeypatch.setattr("secrets.token_hex", lambda _: "same")
        machine = secret()
        views = []
        for end in (
            machine.pass_deadline,
            lambda machine=machine: machine.write("round", {"action": "abandon"}),
        ):
            machine.write("open")
            for other in cohort[1:]:
                machine.contribute(other, [1])
            views += [machine.contribute("c00", [1]).outcome, machine.read("status", site="c00")]
            end()
            views += [machine.read("status", site="c00"), machine.read("read", site="c00")]
        seen.append(json.dumps(views))
    assert seen[0] == seen[1]


def test_epsilon_is_dp_accounting_s():
    machine = secret()
    for _ in range(12):
        empty_round(machine)
    spent = machine.read("status")["privacy"]
    assert spent["epsilon"] == pytest.approx(pld_epsilon((0.25, 1, 12)), rel=1e-4)
    assert (round(spent["epsilon"], 2), round(spent["epsilon_unsampled"], 1)) == (6.45, 20.1)


def test_there_is_no_free_second_draw():
    machine = secret()
    first = machine.session.draw
    machine.write("configure", {"federation": {"cohort": POPULATION[:30], "sample": {"rate": 0.5}}})
    assert machine.session.draw is first
    machine.write("round", {"action": "abandon"})
    machine.write("round", {"cohort": ["c00"]})
    machine.write("round", {"cohort": None})
    empty_round(machine)
    machine.write("configure", {"federation": {"sample": None}})
    expected = pld_epsilon((0.25, 1, 1), (1, 1, 1), (0.5, 1, 1))
    assert machine.read("status")["privacy"]["epsilon"] == pytest.approx(expected, rel=1e-3)


def test_a_count_lowers_no_epsilon():
    machine = secret(sample={"count": 1})
    machine.contribute(machine.session.draw.cohort[0], [1])
    assert machine.read("status")["privacy"]["epsilon"] == pytest.approx(pld_epsilon((1, 1, 1)), rel=1e-4)


@pytest.mark.parametrize("secure", [False, True])
def test_a_round_whose_drawn_clients_stay_away_is_drawn_again_at_its_deadline(secure):
    federation = {"cohort": POPULATION, "sample": {"count": 3}, "deadline_s": 600, "secure": secure}
    machine = Machine({"w": [0]}, federation=federation)
    first = machine.session.draw
    if secure:
        Sites(OnMachine(machine), dict.fromkeys(first.cohort[:2])).run("keys")
    else:
        machine.contribute(first.cohort[0], [1])
    machine.pass_deadline()
    assert (machine.session.version, machine.session.round.number) == (0, 2)
    assert [event["type"] for event in machine.last.events] == ["round_abandoned", "cohort_drawn"]
