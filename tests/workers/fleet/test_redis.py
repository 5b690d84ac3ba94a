"""How the fleet uses Redis: its round trips, its rights, and what it does when Redis changes under it."""

import asyncio
from urllib.parse import quote

import pytest

from gradwire import errors
from gradwire_workers.redis import keys, link, node
from tests.support.fleets import direct, streams, synchronously, until, value
from tests.support.topologies import Sentinel, Standalone


@synchronously
async def test_a_small_step_is_one_round_trip_and_concurrent_ones_share_it(redis, monkeypatch):
    real = node.Node.execute
    trips = []

    async def counting(server, calls, *rest):
        trips.append(len(calls))
        return await real(server, calls, *rest)

    async with direct(redis.url) as caller:
        names = [f"s{i}" for i in range(10)]
        await asyncio.gather(*map(caller.create, names))
        await caller.fleet._loops.close()  # heartbeats and sweeps would be counted too
        monkeypatch.setattr(node, "_ROOM_CHECK_S", 600)
        monkeypatch.setattr(node.Node, "execute", counting)
        await caller.step("s0")
        await asyncio.gather(*map(caller.step, names))
        assert trips == [1, 10]


@synchronously
async def test_only_the_gradient_of_a_remote_step_reaches_the_file(redis):
    def written():
        return redis.info(redis.nodes[0], "persistence")["aof_current_size"]

    async with streams(redis.url) as caller:
        await caller.create("s", 250_000, "adam")
        before = written()
        await caller.step("s", 250_000)
        await caller.read("s")
        assert 1_000_000 < written() - before < 1_010_000


@synchronously
async def test_a_user_with_a_certificate_and_only_our_keys_and_channels(tmp_path):
    with Standalone(tmp_path, secure=True) as redis:
        (server,) = redis.nodes
        redis.ask(server, "ACL", "SETUSER", "narrow", "on", ">its password", "~gw:*", "&gw:*", "+@all")
        redis.ask(server, "CONFIG", "SET", "tls-auth-clients", "yes")
        url = f"rediss://narrow:its%20password@{redis.url.partition('@')[2]}"
        url += f"&ssl_certfile={quote(str(redis.cert))}&ssl_keyfile={quote(str(tmp_path / 'key.pem'))}"
        async with streams(url) as caller:
            await caller.create("s", 300_000)
            assert value(await caller.step("s", 300_000)) == 1


@synchronously
async def test_a_user_with_no_channels_is_told_so(redis):
    redis.ask(redis.nodes[0], "ACL", "SETUSER", "default", "resetchannels")
    async with streams(redis.url) as caller:
        await caller.create("s", 300_000)
        with pytest.raises(errors.Error, match=r"[Nn]o permissions.*channel"):
            await caller.step("s", 300_000)
        assert (await caller.call("status", "s")).fields["version"] == 1


@synchronously
async def test_a_session_in_a_newer_format_is_left_alone(redis):
    async with direct(redis.url) as caller:
        await caller.create("s")
    redis.ask(redis.nodes[0], "HINCRBY", keys.session("s") + keys.HEAD, "format", 1)
    async with direct(redis.url) as caller:
        with pytest.raises(errors.Error, match="needs a newer gradwire"):
            await caller.step("s")


@synchronously
async def test_workers_keep_their_sessions_when_redis_forgets_the_heartbeats(redis):
    async with direct(redis.url) as caller, streams(redis.url) as other:
        assert len(await caller.fleet.workers()) == 2
        await other.workers[0]._loops.close()  # so that it cannot beat again first
        redis.ask(redis.nodes[0], "DEL", keys.FLEET + keys.WORKERS)
        assert len(await caller.fleet.workers()) == 2
        await until(lambda: len(caller.fleet.last_known_workers()) == 1)


@synchronously
async def test_with_one_replica_a_failover_means_503_until_the_old_master_is_back(tmp_path, monkeypatch):
    with Sentinel(tmp_path, replicas=1) as redis:
        async with direct(redis.url) as caller:
            await caller.create("s")
            await caller.step("s")
            old, heir = redis.nodes
            redis.tell_sentinel("SET", "main", "down-after-milliseconds", 300)
            old.kill()
            await until(lambda: redis.masters() == [heir])
            redis.tell_sentinel("SET", "main", "down-after-milliseconds", 30_000)
            with monkeypatch.context() as patch:
                patch.setattr(link, "_PATIENCE_S", 1)
                patch.setattr(node, "_REPLICA_WAIT_MS", 50)
                with pytest.raises(errors.Unavailable, match="0 of 1 replicas"):
                    await caller.step("s", key="k")
            await asyncio.to_thread(lambda: (old.start(), redis.settle()))
            assert value(await caller.step("s", key="k")) == 2
