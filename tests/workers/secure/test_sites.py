"""Secure rounds as sites run them, through the SDK."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import ml_dtypes
import numpy as np
import pytest

import gradwire
from tests.support.processes import eventually


def together(work, *columns):
    with ThreadPoolExecutor(len(columns[0])) as pool:
        return list(pool.map(work, *columns))


def adding(session, rounds=1, **options):
    def take_part(client, amount):
        loop = session.rounds(client, until_version=rounds, timeout_s=60, **options)
        return [round.submit({"w": round.parameters["w"] + amount}) for round in loop]

    return take_part


def test_a_secure_run_follows_a_plain_one_under_a_server_optimizer(client, name):
    model = {
        "w": np.linspace(-1, 1, 40_000, dtype=np.float32).reshape(200, 200),
        "half": np.ones(3, ml_dtypes.bfloat16),
        "running_var": np.ones(2),
        "base": np.ones(2),
    }

    def run(kind, **federation):
        session = client.create(
            name + kind,
            parameters=model,
            frozen=["base"],
            optimizer={"name": "fedadam", "lr": 0.1},
            federation={"quorum": 3, **federation},
        )

        def take_part(i):
            for round in session.rounds(i, until_version=3, timeout_s=60):
                given = round.parameters
                trained = {"w": given["w"] * (0.5 + i / 8) + i, "running_var": given["running_var"] / (i + 1)}
                assert round.submit(trained | ({"half": given["half"] * 2} if i else {}), weight=10**i)

        together(take_part, range(3))
        return session

    plain = run("plain").parameters()
    hidden = run("hidden", secure=True)
    for tensor, value in hidden.parameters().items():
        np.testing.assert_allclose(value.astype(float), plain[tensor].astype(float), atol=1e-6)
    record = hidden.history()[-1]
    assert (sorted(record["participants"]), "weights" in record) == (["0", "1", "2"], False)


def test_integer_buffers_take_the_rounded_mean_and_infinities_stay(client, name):
    model = {"w": 0, "n": np.int64(2**60), "flag": np.bool_(False), "running_mean": [-np.inf, 0]}
    session = client.create(name, parameters=model, federation={"quorum": 3, "secure": True})

    def take_part(i):
        round = next(session.rounds(i, timeout_s=60))
        round.submit({"n": np.int64(2**60 + i * i), "flag": np.bool_(i), "running_mean": [-np.inf, i]})

    together(take_part, range(3))
    result = session.parameters(after=0)
    assert (int(result["n"]), result["flag"], result["running_mean"].tolist()) == (
        2**60 + 2,
        True,
        [-np.inf, 1],
    )


def test_async_sites_with_tokens_are_sampled(client, server, name):
    federation = {"secure": True, "sample": {"count": 3}}
    session = client.create(name, parameters={"w": 0}, federation=federation)
    tokens = [session.create_token(i)["token"] for i in range(6)]

    async def take_part(token):
        async with gradwire.AsyncClient(server.url, api_key=token) as own:
            async for round in own.session(name).rounds(secure=True, until_version=4, timeout_s=60):
                round.state["rounds"] = round.state.get("rounds", 0) + 1
                await round.submit({"w": round.parameters["w"] + int(round.client)}, metrics={"loss": 1})
                assert await round.report({"accuracy": 1}) is False

    async def everyone():
        await asyncio.gather(*map(take_part, tokens))

    asyncio.run(everyone())
    cohorts = [record["participants"] for record in session.history(after=0)]
    assert [len(cohort) for cohort in cohorts] == [3] * 4
    assert session.parameters()["w"] == pytest.approx(sum(int(i) for cohort in cohorts for i in cohort) / 3)
    assert session.evaluations() == []


def test_under_privacy_sites_clip_and_the_round_is_charged_in_full(client, name):
    pytest.importorskip("dp_accounting")
    privacy = {"clip_norm": 5, "noise_multiplier": 0.01}
    federation = {"secure": True, "privacy": privacy, "cohort": list("abc"), "sample": {"rate": 0.01}}
    session = client.create(name, parameters={"w": np.zeros(40_000), "running_var": 1}, federation=federation)
    together(adding(session), "abc", [1, 100, 0.01])
    w = session.parameters()["w"]
    assert w.mean() == pytest.approx((5 / 200 + 5 / 200 + 0.01) / 3, abs=6e-4)
    assert w.std() == pytest.approx(0.01 * 5 / 3, rel=0.03)
    spent = session.status()["privacy"]
    assert spent["epsilon"] == spent["epsilon_unsampled"] > 1000


def test_a_site_that_restarts_or_skips_holds_up_nobody_and_joins_the_next_round(client, name):
    session = client.create(name, parameters={"w": 0}, federation={"quorum": 6, "secure": True})

    def take_part(client):
        loop = session.rounds(client, until_version=2, timeout_s=60)
        if client in "ef":
            next(loop)
        if client == "e":
            loop = session.rounds(client, until_version=2, timeout_s=60)
        return [round.version for round in loop if round.submit({"w": round.parameters["w"] + 1})]

    assert together(take_part, "abcdef") == [[0, 1]] * 4 + [[1]] * 2
    assert session.parameters()["w"] == 2


def test_sites_go_on_after_an_abandoned_round(client, name):
    session = client.create(name, parameters={"w": 0}, federation={"quorum": 3, "secure": True})

    def take_part(client):
        loop = session.rounds(client, until_version=1, timeout_s=60)
        if client == "c":
            kept = next(loop)
            eventually(lambda: session.status()["round"]["received"] == 2)
        for round in loop:
            round.submit({"w": 3})
        return client == "c" and kept

    together(take_part, "abc")
    assert (session.parameters()["w"], session.status()["round"]["number"]) == (3, 3)


def test_a_site_whose_loop_fails_is_not_waited_for(client, name):
    session = client.create(name, parameters={"w": 0}, federation={"quorum": 4, "secure": True})

    def take_part(client, amount):
        with suppress(gradwire.Invalid):
            adding(session)(client, amount)

    together(take_part, "abcd", [1, 2, 3, 1e30])
    assert session.parameters()["w"] == 2


def test_deadlines_end_the_phases_by_themselves(client, name):
    federation = {"quorum": 9, "min_clients": 4, "deadline_s": 2, "secure": {"phase_s": 2}}
    session = client.create(name, parameters={"w": 0}, federation=federation)

    def take_part(i):
        round = next(session.rounds(i, timeout_s=60))
        return round.submit({"w": 1}) if i else round  # While it is kept, the site has not left.

    together(take_part, range(4))
    status = session.status()
    assert (status["version"], status["round"]["number"]) == (0, 2)
    assert [event["by"] for event in session.events() if event["type"] == "round_abandoned"] == ["server"]


def test_nothing_plain_goes_to_or_from_the_wrong_kind_of_session(client, name):
    session = client.create(name, parameters={"w": 0}, federation={"quorum": 3})
    with pytest.raises(gradwire.Conflict, match="not secure"):
        next(session.rounds("a", secure=True))
    session.configure(federation={"secure": True})
    with pytest.raises(gradwire.Conflict, match="only masked"):
        session.submit(deltas={"w": 1}, client="a", base_version=0)
    with pytest.raises(gradwire.Invalid, match="compression"):
        next(session.rounds("a", compression="int8"))
    with pytest.raises(gradwire.Invalid, match="weight"):
        session.create_token("a", weight=2)
    with pytest.raises(TimeoutError):
        next(session.rounds("a", timeout_s=0.2))
    assert session.status()["round"]["secure"]["members"] == []
