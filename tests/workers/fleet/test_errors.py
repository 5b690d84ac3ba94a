"""Errors that nobody foresaw: in a background job, in stored data, and from Redis itself."""

import asyncio
import base64
import gc
import tracemalloc
from contextlib import suppress

import numpy as np
import pytest

from gradwire import errors
from gradwire_workers import tokens
from gradwire_workers.dispatch import inbox, mailbox, roster
from gradwire_workers.redis import keys
from gradwire_workers.store import index
from gradwire_workers.store.patrol import Patrol
from tests.support.fleets import direct, streams, synchronously, until, value
from tests.support.processes import Redis, Server, eventually


@pytest.mark.parametrize(
    ("job", "holder", "function"),
    [
        ("heartbeat", roster.Roster, "beat"),
        ("deadlines", index, "deadlines"),
        ("patrol", Patrol, "next_due"),
        ("clean-up", inbox.Inbox, "forget_old"),
        ("mailbox", mailbox, "_decode"),
    ],
)
@synchronously
async def test_a_background_job_outlives_an_error(redis, monkeypatch, job, holder, function):
    async with streams(redis.url) as caller:
        (worker,) = caller.workers
        await caller.create("s")
        with monkeypatch.context() as patch:
            patch.setattr(holder, function, lambda *_: 1 / 0)
            stepped = asyncio.ensure_future(caller.step("s"))
            await until(lambda: job in worker.failing_jobs())
        await until(lambda: not worker.failing_jobs())
        assert value(await stepped) == 1


def test_readiness_follows_the_background_jobs(tmp_path):
    with Server(tmp_path) as server, server.http() as http:
        server.redis().set(keys.DEADLINES, "of another type")
        eventually(lambda: "deadlines" in http.get("/readyz").text)
        assert http.get("/readyz").status_code == 503
        server.redis().delete(keys.DEADLINES)
        eventually(lambda: http.get("/readyz").status_code == 200)


@pytest.mark.parametrize(
    "damage",
    [("HSET", "summary", "{"), ("HSET", "summary", "[]"), ("HDEL", "step"), ("SET", "of another type")],
    ids=str,
)
@synchronously
async def test_a_damaged_session_is_listed_as_such_among_the_others(redis, damage):
    async with direct(redis.url) as caller:
        await asyncio.gather(*map(caller.create, "abc"))
        redis.ask(redis.nodes[0], damage[0], keys.session("b") + keys.HEAD, *damage[1:])
        listed = (await caller.fleet.sessions("", "", 10))["sessions"]
    assert [(each["name"], "damaged" in each) for each in listed] == [("a", False), ("b", True), ("c", False)]


@pytest.mark.parametrize("key", [keys.LOG, keys.HISTORY, keys.RECEIPTS])
@synchronously
async def test_a_key_of_the_wrong_type_is_damage_and_refuses_the_whole_write(redis, key):
    async with direct(redis.url) as caller:
        await caller.create("s")
        redis.ask(redis.nodes[0], "SET", keys.session("s") + key, "of another type")
        with pytest.raises(errors.Damaged):
            await caller.step("s")
        assert (await caller.fleet.sessions("", "", 1))["sessions"][0]["version"] == 0
        assert caller.fleet.link.resend_count == 0
        await caller.create("s", if_exists="replace")
        assert value(await caller.step("s")) == 1


@pytest.mark.parametrize("command", ["evalsha", "rpush"])
@synchronously
async def test_a_missing_permission_is_reported_at_once_and_not_as_an_outage(redis, command):
    async with direct(redis.url) as caller:
        await caller.create("s")
        redis.ask(redis.nodes[0], "ACL", "SETUSER", "default", f"-{command}")
        with pytest.raises(errors.Error, match="refused a command") as refusal:
            await caller.step("s")
        assert (refusal.value.status, caller.fleet.link.resend_count) == (500, 0)


@synchronously
async def test_after_a_managed_failover_the_same_address_leads_to_the_new_master(tmp_path):
    """A managed service moves its name to the new master, and leaves open connections with the old one."""

    async def carry(reader, writer):
        with suppress(OSError):
            while data := await reader.read(1 << 16):
                writer.write(data)
        writer.close()

    async def forward(reader, writer):
        upstream = await asyncio.open_connection("127.0.0.1", master.port)
        await asyncio.gather(carry(reader, upstream[1]), carry(upstream[0], writer))

    quick = ("--repl-diskless-sync-delay", "0")
    with Redis(tmp_path / "old", *quick) as old, Redis(tmp_path / "new", *quick) as new:
        master = old
        address = await asyncio.start_server(forward, "127.0.0.1", 0)
        async with direct(f"redis://127.0.0.1:{address.sockets[0].getsockname()[1]}") as caller:
            await caller.create("s")
            await caller.step("s")
            new.client().replicaof("127.0.0.1", old.port)
            await until(lambda: new.client().info("replication")["master_link_status"] == "up")
            new.client().replicaof("NO", "ONE")
            old.client().replicaof("127.0.0.1", new.port)
            master = new
            assert value(await caller.step("s")) == 2
        address.close()


@synchronously
async def test_tokens_that_strangers_make_up_leave_nothing_in_memory(redis):
    async def try_tokens(length):
        for i in range(300):
            name = base64.urlsafe_b64encode(f"{i}{'é' * length}".encode()).decode()
            with pytest.raises(errors.Unauthorized):
                await tokens.verify(caller.fleet, f"{tokens.PREFIX}{name}.0")

    async with direct(redis.url) as caller:
        await try_tokens(1)
        tracemalloc.start()
        try:
            await try_tokens(190)
            await try_tokens(5000)
            gc.collect()
            assert tracemalloc.get_traced_memory()[0] < 150_000
        finally:
            tracemalloc.stop()


@synchronously
async def test_an_open_robust_round_does_not_let_the_log_grow(redis):
    size = 250_000
    steps = 100
    federation = {"mode": "buffered", "quorum": 3, "aggregator": "median"}

    async def contribute(caller, client, delta):
        fields = {"client": client, "base_version": 0 if client == "a" else steps}
        await caller.call("contribute", "s", fields, {"@deltas/w": np.full(size, delta, np.float32)})

    async with direct(redis.url) as caller:
        await caller.call("create", "s", {"federation": federation}, {"w": np.zeros(size, np.float32)})
        await contribute(caller, "a", 2)
        for _ in range(steps):
            await caller.step("s", size)
        assert redis.ask(redis.nodes[0], "LLEN", keys.session("s") + keys.LOG) < steps / 3
    async with direct(redis.url) as caller:  # It has only the snapshot to find the first contribution in.
        await contribute(caller, "b", 1)
        await contribute(caller, "c", 9)
        assert await caller.read("s") == steps + 2
