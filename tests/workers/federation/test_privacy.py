"""Clipping, the noise, the accounting, and everything else that could leave a private session."""

import json
import math
import sys

import numpy as np
import pytest
import scipy.optimize
import scipy.stats

from gradwire import codec, errors
from gradwire_workers.commands.federated import budget
from tests.support.machine import Machine

NOISY = {"clip_norm": 2, "noise_multiplier": 1.5}


def exact_epsilon(multipliers, delta):
    """Solves the Gaussian mechanism's own δ(ε) (Balle and Wang 2018), with no accountant."""
    mu = math.sqrt(sum(z**-2 for z in multipliers))
    cdf = scipy.stats.norm.cdf
    return scipy.optimize.brentq(
        lambda e: cdf(mu / 2 - e / mu) - math.exp(e) * cdf(-mu / 2 - e / mu) - delta, 0, 100
    )


def one_round(session):
    session.submit(deltas={"w": [1]}, client="a", base_version=session.status()["version"])


def test_deltas_are_clipped_as_a_whole_and_count_equally(federate):
    session = federate({"v": [10], "w": [10]}, quorum=3, privacy={"clip_norm": 5, "noise_multiplier": 0})
    session.submit(parameters={"v": [40], "w": [50]}, client="a", base_version=0, weight=1000)
    session.submit(deltas={"v": [1], "w": [0]}, client="b", base_version=0)
    quantized = {"gradients": {"v": np.int8([0]), "w": np.int8([-100])}, "scales": {"v": [1], "w": [7]}}
    session.submit(**quantized, client="c", base_version=0)
    assert dict(session.parameters()) == pytest.approx({"v": 10 + 4 / 3, "w": 10 + 9 / 3})
    assert session.status()["privacy"]["epsilon"] is None


def test_the_noise_is_gaussian_of_the_stated_size_and_never_repeats(federate, client, name):
    zero = {"v": np.zeros(100_001, np.float32), "w": np.zeros(100_001, np.float32)}
    session = federate(zero, quorum=2, privacy=NOISY)
    twins = [session.fork(f"{name}-fork"), client.restore(f"{name}-restored", session.checkpoint())]
    draws = []
    for target in (session, *twins, session):
        before = target.parameters()
        for sender in "ab":
            target.submit(deltas=zero, client=sender, base_version=before.version)
        draws += [(tensor - before[key]) / (2 * 1.5 / 2) for key, tensor in target.parameters().items()]
    # These bounds are so wide that a right generator misses them once in 10^9 runs.
    assert min(scipy.stats.kstest(draw, "norm").pvalue for draw in draws) > 1e-10
    assert abs(np.std(draws) - 1) < 0.006
    assert abs(np.corrcoef(draws) - np.eye(len(draws))).max() < 0.025


def test_epsilon_is_exact_across_changes_forks_and_checkpoints(federate, client, name):
    pytest.importorskip("dp_accounting")
    session = federate({"w": [0]}, quorum=1, privacy=NOISY)
    assert session.status()["privacy"]["epsilon"] == 0
    for _ in range(3):
        one_round(session)
    assert session.status()["privacy"]["epsilon"] == pytest.approx(exact_epsilon([1.5] * 3, 1e-5))
    session.configure(federation={"privacy": {"clip_norm": 1, "noise_multiplier": 4, "delta": 1e-7}})
    fork = session.fork(f"{name}-fork", optimizer={"name": "fedadam"})
    for target in (fork, client.restore(f"{name}-restored", session.checkpoint()), session):
        one_round(target)
        spent = target.status()["privacy"]
        assert (spent["epsilon"], spent["rounds"]) == (pytest.approx(exact_epsilon([1.5] * 3 + [4], 1e-7)), 4)


def test_a_round_without_noise_voids_epsilon_for_good(federate, name):
    session = federate({"w": [0]}, quorum=1, privacy=NOISY)
    plain = session.fork(f"{name}-plain", federation={"privacy": None})
    one_round(plain)
    spent = plain.configure(federation={"privacy": NOISY})["privacy"]
    assert (spent["epsilon"], spent["unnoised_rounds"]) == (None, 1)


def test_privacy_cannot_be_dropped_or_changed_under_a_round(federate):
    session = federate({"w": [0]}, quorum=2, privacy=NOISY)
    assert session.configure(federation={"quorum": 3})["privacy"]["noise_multiplier"] == 1.5
    for federation in (None, {"privacy": None}, {"mode": "async"}, {"aggregator": "median"}):
        with pytest.raises(errors.Invalid, match="privacy"):
            session.configure(federation=federation)
    one_round(session)
    with pytest.raises(errors.Conflict, match="privacy"):
        session.configure(federation={"privacy": NOISY | {"clip_norm": 1e-9}})


def test_nothing_of_a_client_s_data_leaves_unnoised(federate, server):
    session = federate({"w": [0], "running_var": [1], "n": np.int64(0)}, quorum=2, privacy=NOISY)
    secrets = {"w": [0.7654321], "running_var": [87654321], "n": np.int64(97654321)}

    def contribute(client):
        fields = {"weight": 17654321, "metrics": {"loss": 27654321}}
        return session.submit(parameters=secrets, client=client, base_version=0, **fields)

    def everything():
        fields, tensors = codec.decode(session.checkpoint())
        values = {name: tensor.tolist() for name, tensor in tensors.items()}
        return json.dumps([session.status(), session.history(), fields, values, server.output()])

    assert contribute("a").info["ignored"] == ["buffers", "metrics", "weight"]
    assert "7654321" not in everything()
    session.abandon_round()
    assert session.status()["privacy"]["rounds"] == 0
    contribute("a"), contribute("b")
    assert "7654321" not in everything()
    result = session.parameters()
    assert (result["running_var"], result["n"]) == ([1], 0)
    assert session.history()[-1]["gradient_norm"] == abs(result["w"].item())


def test_a_private_round_takes_whole_models_and_never_its_first_parameters(federate):
    session = federate(None, quorum=1, privacy=NOISY)
    with pytest.raises(errors.Conflict, match="no parameters yet"):
        session.submit(parameters={"w": [1]}, client="a", base_version=0)
    session.set_parameters({"v": [0], "w": [0]})
    with pytest.raises(errors.Invalid, match="lacks 'v'"):
        one_round(session)


def test_an_overflow_after_the_noise_is_paid_for(federate):
    loud = {"clip_norm": 1e20, "noise_multiplier": 1}
    session = federate({"w": np.float16([0])}, quorum=1, privacy=loud)
    one_round(session)
    status = session.status()
    assert (status["version"], status["privacy"]["rounds"]) == (0, 1)


def test_without_the_accountant_the_status_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "dp_accounting", None)
    machine = Machine({"w": [0]}, federation={"quorum": 1, "privacy": NOISY | {"noise_multiplier": 1.2345}})
    machine.contribute("a", [1])
    spent = budget.describe(machine.session)
    assert spent["epsilon"] is None
    assert "gradwire[privacy]" in spent["note"]
    with pytest.raises(errors.Invalid, match=r"gradwire\[privacy\]"):
        machine.write("configure", {"federation": {"privacy": {"max_epsilon": 50}}})
