"""What a command does, whichever dispatcher carries it and whatever kind of Redis holds it."""

import asyncio

import numpy as np
import pytest

from gradwire import codec, errors
from gradwire_workers.contract import Command
from gradwire_workers.redis import keys
from tests.support.fleets import DISPATCHERS, synchronously, until, value
from tests.support.topologies import Cluster, Sentinel, Standalone

# Inline; a chunk, and a reply in the mail; a chunk, and a parcel; several chunks.
SIZES = [4, 20_000, 200_000, 700_000]


@pytest.fixture(scope="module", params=[Standalone, Sentinel, Cluster])
def redis(request, tmp_path_factory):
    with request.param(tmp_path_factory.mktemp("redis"), secure=True) as running:
        yield running


@pytest.fixture(params=DISPATCHERS)
def connect(request, redis):
    return lambda: request.param(redis.url)


@synchronously
async def test_steps_apply_and_outlive_the_fleet(connect, name):
    async with connect() as caller:
        for size in SIZES:
            assert (await caller.create(f"{name}-{size}", size)).status == 201
            for version in (1, 2):
                reply = await caller.step(f"{name}-{size}", size, 0.5)
                assert (reply.fields["version"], value(reply)) == (version, version / 2)
    async with connect() as caller:
        assert [await caller.read(f"{name}-{size}") for size in SIZES] == [1] * len(SIZES)


@synchronously
async def test_a_key_applies_once(connect, name):
    async with connect() as caller:
        await caller.create(name, 20_000)
        replies = await asyncio.gather(*(caller.step(name, 20_000, key="k") for _ in range(5)))
        assert sorted(reply.fields.get("replayed", False) for reply in replies) == [False, *[True] * 4]
        with pytest.raises(errors.KeyReused):
            await caller.step(name, 20_000, 2, key="k")
        await caller.step(name, 20_000, key="lent", sequence=2)
        with pytest.raises(errors.Conflict, match="moved on"):
            await caller.step(name, 20_000, key="lent", sequence=1)
    async with connect() as caller:
        again = await caller.step(name, 20_000, key="k")
        assert (again.fields["replayed"], value(again)) == (True, 2)


@synchronously
async def test_concurrent_writers_each_get_a_version_of_their_own(connect, name):
    async with connect() as caller:
        names = [f"{name}-{i}" for i in range(6)]
        await asyncio.gather(*map(caller.create, names))
        replies = await asyncio.gather(*(caller.step(each) for each in names for _ in range(20)))
        seen = sorted((reply.fields["version"], value(reply)) for reply in replies)
        assert seen == [(version, version) for version in range(1, 21) for _ in names]


@synchronously
async def test_a_refusal_keeps_its_kind_and_changes_nothing(connect, name):
    async with connect() as caller:
        with pytest.raises(errors.NotFound):
            await caller.step(name)
        await caller.create(name)
        await caller.step(name, by=2.0**127)
        with pytest.raises(errors.AlreadyExists):
            await caller.create(name)
        with pytest.raises(errors.Invalid, match="'w'"):
            await caller.step(name, 5)
        for gradient in (np.nan, 2.0**127):
            with pytest.raises(errors.NotFinite):
                await caller.step(name, by=gradient)
        with pytest.raises(errors.Stale) as stale:
            await caller.call("step", name, {"base_version": 0}, {"w": np.ones(4)})
        assert (stale.value.version, await caller.read(name)) == (1, 2.0**127)


@synchronously
async def test_a_wait_ends_with_a_step_or_a_deletion(connect, name):
    async with connect() as caller:
        await caller.create(name)
        reads = caller.fleet.reads
        assert await reads.after(name, None, 0, 0.01) is None
        next_one, doomed = (asyncio.create_task(reads.after(name, None, v, 60)) for v in (0, 1))
        await caller.step(name)
        assert value(await next_one) == 1
        await caller.call("delete", name)
        with pytest.raises(errors.NotFound):
            await doomed


@pytest.mark.parametrize("steps_of_the_new_one", [0, 1])
@synchronously
async def test_a_wait_never_reads_a_session_that_took_the_name(connect, name, steps_of_the_new_one):
    async with connect() as caller:
        reads = caller.fleet.reads
        read = reads.current

        async def read_after_a_replacement(*arguments):
            await caller.create(name, if_exists="replace")
            for _ in range(steps_of_the_new_one):
                await caller.step(name)
            return await read(*arguments)

        await caller.create(name)
        await caller.step(name)
        reads.current = read_after_a_replacement
        with pytest.raises(errors.NotFound, match="replaced during the wait"):
            await reads.after(name, None, 0, 5)


@synchronously
async def test_fork_list_history_replace_and_delete(connect, redis, name):
    async with connect() as caller:
        fleet = caller.fleet
        twin = f"{name}/{{ü}} twin"
        await caller.create(name, 300_000)
        await caller.step(name, 300_000)
        await fleet.fork(Command("checkpoint", name), codec.pack({"name": twin}, {}))
        assert value(await caller.step(twin, 300_000)) == 2
        assert [r["version"] for r in (await fleet.history(name, -1, 10))["history"]] == [0, 1]
        await caller.create(name, if_exists="replace")
        listed = (await fleet.sessions(name[:-1], name, 1000))["sessions"]
        assert {(name, 0), (twin, 2)} <= {(found["name"], found["version"]) for found in listed}
        for each in (name, twin):
            assert (await caller.call("delete", each)).status == 204
        prefixes = keys.session(name), keys.session(twin)
        await until(lambda: not any(key.startswith(prefixes) for key in redis.all_keys()))
