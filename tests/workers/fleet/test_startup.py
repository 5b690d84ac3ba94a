"""A Redis that cannot keep the chosen durability is refused at start, with the setting that mends it."""

import asyncio
import subprocess

import pytest

from gradwire import errors
from gradwire_workers.redis import durability, link, node
from gradwire_workers.redis.address import Address
from tests.support.fleets import direct, synchronously, value
from tests.support.processes import GRADWIRE, environment, eventually
from tests.support.topologies import Sentinel, Standalone


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(durability, "_PATIENCE_S", 0.3)


async def start(url, level="disk", replicas=None):
    connected = await durability.connect(url, level, replicas)
    await connected.close()
    return connected.quorum.full


@pytest.mark.parametrize(
    ("settings", "level", "advice"),
    [
        (["--appendonly", "no"], "disk", "`appendonly yes`"),
        (["--appendfsync", "everysec"], "disk", "`appendfsync always`"),
        (["--no-appendfsync-on-rewrite", "yes"], "disk", "`no-appendfsync-on-rewrite no`"),
        (["--rename-command", "CONFIG", ""], "disk", "CONFIG GET"),
        (["--maxmemory-policy", "allkeys-lru"], "memory", "`maxmemory-policy noeviction`"),
        ([], "replica", "`replicaof`"),
    ],
)
@synchronously
async def test_unfit_settings_are_refused(tmp_path, settings, level, advice):
    with Standalone(tmp_path, *settings) as redis, pytest.raises(errors.Invalid, match=advice):
        await start(redis.url, level)


@synchronously
async def test_a_managed_redis_serves_at_the_lower_levels(tmp_path):
    managed = ["--appendonly", "no", "--maxmemory-policy", "volatile-lru", "--rename-command", "CONFIG", ""]
    with Standalone(tmp_path, *managed, replicas=1) as redis:
        assert [await start(redis.url, level) for level in ("memory", "replica")] == [0, 1]
        with pytest.raises(errors.Invalid, match="is a replica"):
            await start(f"redis://127.0.0.1:{redis.nodes[1].port}", "memory")
        for level, count in (("memory", 1), ("replica", 0)):
            with pytest.raises(errors.Invalid, match=f"--durability {level}"):
                await start(redis.url, level, count)


@synchronously
async def test_nothing_is_answered_below_the_number_of_replicas(tmp_path, monkeypatch):
    with Standalone(tmp_path, "--appendonly", "no", replicas=1) as redis:
        async with direct(redis.url, durability="replica") as caller:
            await caller.create("s")
            redis.nodes[1].kill()
            with monkeypatch.context() as patch:
                patch.setattr(link, "_PATIENCE_S", 0.2)
                patch.setattr(node, "_REPLICA_WAIT_MS", 50)
                # The master holds the first try, which neither a repeat nor a read may show as done.
                for call in (caller.step("s", key="k"), caller.step("s", key="k"), caller.read("s")):
                    with pytest.raises(errors.Unavailable, match="0 of 1 replicas"):
                        await call
            await asyncio.to_thread(lambda: (redis.nodes[1].start(), redis.settle()))
            assert value(await caller.step("s", key="k")) == 1


@synchronously
async def test_a_sentinel_master_whose_replicas_are_away_is_refused(tmp_path):
    with Sentinel(tmp_path, replicas=1) as redis:
        with pytest.raises(errors.Unavailable, match="no master named 'other'"):
            await start(redis.url.replace("/main", "/other"))
        redis.nodes[1].kill()
        eventually(lambda: not redis.info(redis.nodes[0], "replication")["connected_slaves"])
        with pytest.raises(errors.Invalid, match="--replicas"):
            await start(redis.url)
        # The first of these two Sentinels is no Sentinel any more.
        assert await start(redis.url.replace("://", f"://127.0.0.1:{redis.nodes[1].port},"), replicas=0) == 0


@synchronously
async def test_wrong_credentials_are_refused_and_not_shown(tmp_path):
    with Standalone(tmp_path, secure=True) as redis:
        for url, cause in [
            (redis.url.replace("w0rd", "w0rd2"), "refused the password"),
            (f"rediss://{redis.url.partition('@')[2]}", "needs one"),
            (redis.url.partition("?")[0], "certificate verify failed"),
            (redis.url.replace("%2F", "/"), "percent-encoded"),
        ]:
            with pytest.raises(errors.Error, match=cause) as refusal:
                await start(url)
            assert "w0rd" not in refusal.value.detail


@pytest.mark.parametrize(
    "url",
    [
        "localhost:6379",
        "http://host",
        "redis://host:port",
        "redis+sentinel://host",
        "unix://",
        "redis://h?colour=1",
    ],
)
def test_a_url_that_cannot_be_read_gets_the_forms_that_can(url):
    with pytest.raises(errors.Invalid, match="looks like"):
        Address.parse(url)


def test_a_sentinel_url_holds_both_passwords():
    address = Address.parse(" redis+sentinel://me:a%40b@one,[::1]:7/my%20master/2?sentinel_password=c%26d\n")
    assert (address.seeds, address.master) == ([("one", 26379), ("::1", 7)], "my master")
    assert address.options == {"username": "me", "password": "a@b", "db": 2}
    assert address.sentinel_options == {"password": "c&d"}


def test_the_command_refuses_in_one_line(tmp_path):
    with Standalone(tmp_path, "--appendonly", "no") as redis:
        env = environment(GRADWIRE_REDIS_URL=redis.url)
        done = subprocess.run([*GRADWIRE, "worker"], env=env, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "`appendonly yes`" in done.stderr
