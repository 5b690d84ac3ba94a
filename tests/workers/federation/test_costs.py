"""What a contribution costs the server, counted and not timed."""

import numpy as np
import pytest

from gradwire import codec
from gradwire_workers.engine.compute import Compute
from gradwire_workers.redis import keys
from tests.support.fleets import direct, synchronously
from tests.support.topologies import Standalone

MODEL = {"w": np.ones(1000, np.float32)}
CONTRIBUTION = {"client": "a", "base_version": 0}


@pytest.fixture(scope="module")
def redis(tmp_path_factory):
    with Standalone(tmp_path_factory.mktemp("redis")) as running:
        yield running


def calls_of(monkeypatch, owner, name):
    """A list that gains the arguments of each call from now on."""
    real = getattr(owner, name)
    calls = []

    def noting(*arguments):
        calls.append(arguments)
        return real(*arguments)

    monkeypatch.setattr(owner, name, noting)
    return calls


@synchronously
async def test_a_write_with_metrics_is_one_round_trip(redis, name, monkeypatch):
    async with direct(redis.url) as caller:
        await caller.call("create", name, {"federation": {"mode": "async"}}, MODEL)
        plain = calls_of(monkeypatch, caller.fleet.link, "send")
        durable = calls_of(monkeypatch, caller.fleet.link, "send_durably")
        await caller.call("contribute", name, CONTRIBUTION | {"metrics": {"loss": 1}}, MODEL)
        assert [prefix for prefix, *_ in plain + durable].count(keys.session(name)) == 1


@synchronously
async def test_a_small_contribution_to_a_median_of_many_takes_no_thread(redis, name, monkeypatch):
    async with direct(redis.url) as caller:
        await caller.call("create", name, {"federation": {"quorum": 5000, "aggregator": "median"}}, MODEL)
        handed_over = calls_of(monkeypatch, Compute, "in_thread")
        await caller.call("contribute", name, CONTRIBUTION, MODEL)
        assert not handed_over
        await caller.call("round", name, {"action": "close"})
        assert handed_over


@synchronously
async def test_a_contribution_with_a_key_is_decoded_once(redis, name, monkeypatch):
    async with direct(redis.url) as caller:
        await caller.call("create", name, {"federation": {"quorum": 2}}, MODEL)
        decodings = calls_of(monkeypatch, codec, "decode")
        await caller.call("contribute", name, CONTRIBUTION, MODEL, key="k")
        assert len(decodings) == 1
