"""The contract of a blob store. A new store is its file, and a row in `tests.support.stores`."""

import asyncio
import errno
import os
import signal
import time
from pathlib import Path

import numpy as np
import pytest

from gradwire import buffers, errors
from gradwire_workers.engine import snapshots
from gradwire_workers.redis import keys
from gradwire_workers.store import journal
from gradwire_workers.store.blobs import folder, ledger, pairing, s3, stores
from gradwire_workers.store.blobs.base import Unreadable
from gradwire_workers.store.blobs.payload import Payload
from tests.support.fleets import DISPATCHERS, direct, streams, synchronously, until, value
from tests.support.stores import OUTSIDE
from tests.support.topologies import Cluster, Standalone

SIZE = 300_000  # Large enough for every store.
outside = pytest.mark.parametrize("blobs", OUTSIDE, indirect=True)


async def stored_ids(caller):
    await caller.fleet.blobs.tasks.close(60)
    return set(filter(ledger.is_id, await caller.fleet.blobs.outside.listing()))


async def sweep(caller, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(stores, "ORPHAN_S", -5)
        await caller.fleet.blobs.sweep()


def forget(caller, name="s"):
    """As after a crash: the next command loads the session, and no last snapshot is written."""
    for fleet in getattr(caller, "workers", [caller.fleet]):
        fleet._engine._cache.drop(name)


@synchronously
async def test_a_blob_comes_back_whole_until_it_is_discarded(redis, blobs):
    rng = np.random.default_rng(0)
    async with direct(redis.url, blobs=blobs) as caller:
        store = caller.fleet.blobs
        # Each size reuses the file of the one before, where a folder has one about as large.
        for size in (40_000, 1 << 20, (1 << 20) + 4097, (1 << 20) + 1, 2 * s3.PART_BYTES + 5):
            for data in (buffers.allocate(size), np.empty(size + 1, np.uint8)[1:]):
                data[:] = rng.integers(0, 256, size, np.uint8)
                payload = Payload(store, "s", data)
                for filled in sorted(rng.integers(0, size, 3)):
                    payload.advance(int(filled))
                blob = await payload.stage()
                assert np.array_equal(await store.load("s", blob), data)
                payload.offers = 0
                await payload.discard()
                with pytest.raises(Unreadable):
                    await store.load("s", blob)


@outside
@pytest.mark.parametrize("connect", DISPATCHERS)
@synchronously
async def test_only_the_blobs_in_use_stay(redis, blobs, connect):
    async with connect(redis.url, blobs=blobs) as caller:
        await caller.create("s", SIZE)
        await caller.step("s", SIZE, key="k")
        await caller.step("s", SIZE, key="k")
        with pytest.raises(errors.NotFinite):
            await caller.step("s", SIZE, np.nan)
        assert len(await stored_ids(caller)) == 2
        assert not [key for key in redis.all_keys() if keys.CHUNK in key]
        forget(caller)
        assert await caller.read("s") == 1
        await caller.create("s", SIZE, if_exists="replace")
        await caller.call("delete", "s")
    async with direct(redis.url, blobs=blobs) as caller:
        assert await stored_ids(caller) == set()


@outside
@pytest.mark.parametrize("connect", DISPATCHERS)
@synchronously
async def test_a_writer_that_wakes_after_the_sweeper_uploads_again(redis, blobs, connect, monkeypatch):
    real = journal.commit
    swept = []

    async def frozen_before_the_commit(link, name, write):
        if not swept:
            await write.payload.finish()
            await sweep(caller, monkeypatch)
            swept.append(write.payload.blob.id not in await caller.fleet.blobs.outside.listing())
        return await real(link, name, write)

    async with connect(redis.url, blobs=blobs) as caller:
        await caller.create("s", SIZE)
        monkeypatch.setattr(journal, "commit", frozen_before_the_commit)
        assert value(await caller.step("s", SIZE)) == 1
        assert swept == [True]
        await sweep(caller, monkeypatch)
        forget(caller)
        assert await caller.read("s") == 1


@synchronously
async def test_in_a_cluster_each_blob_is_judged_in_its_session_s_slot(tmp_path, monkeypatch):
    with Cluster(tmp_path / "redis") as redis:
        async with direct(redis.url, blobs=str(tmp_path / "blobs")) as caller:
            for name in "abcdef":
                await caller.create(name, SIZE)
                await Payload(caller.fleet.blobs, name, buffers.allocate(1 << 20)).stage()
            await sweep(caller, monkeypatch)
            assert len(await stored_ids(caller)) == 6
            for name in "abcdef":
                forget(caller, name)
                assert await caller.read(name) == 0


@outside
@pytest.mark.parametrize("damage", ["missing", "altered", "short"])
@synchronously
async def test_a_missing_or_altered_blob_is_damage(redis, blobs, damage):
    async with direct(redis.url, blobs=blobs) as caller:
        await caller.create("s", SIZE)
        forget(caller)
        store = caller.fleet.blobs.outside
        (blob_id,) = await stored_ids(caller)
        path = blob_id if store.name == "folder" else f"{blob_id}/0"
        text = await store.read_note(path)
        await store.remove([blob_id])
        if damage != "missing":
            changed = text[:9000] + b"\1" + text[9001:] if damage == "altered" else text[:-4096]
            await store.write_note(path, changed, replace=True)
        with pytest.raises(errors.Damaged, match=blob_id):
            await caller.read("s")
        await caller.create("s", SIZE, if_exists="replace")
        assert value(await caller.step("s", SIZE)) == 1


@outside
@synchronously
async def test_a_store_and_a_redis_that_do_not_belong_together_do_not_start(redis, blobs, tmp_path):
    async with direct(redis.url, blobs=blobs) as caller:
        await caller.create("s", SIZE)
    with Standalone(tmp_path / "other") as other:
        for url, address in ((other.url, blobs), (redis.url, f"{blobs}-2"), (redis.url, "redis")):
            with pytest.raises(errors.Invalid, match="--blobs"):
                async with direct(url, blobs=address):
                    pass
    async with direct(redis.url, blobs=blobs) as caller:
        assert await caller.read("s") == 0


@outside
@synchronously
async def test_processes_that_start_together_agree_on_one_id(redis, blobs):
    async with direct(redis.url) as caller:
        await asyncio.gather(*(pairing.pair(caller.fleet.link, stores.open_store(blobs)) for _ in range(4)))
        assert await pairing.mismatch(caller.fleet.link, stores.open_store(blobs)) is None


@outside
@pytest.mark.parametrize("became", ["an older copy", "empty"])
@synchronously
async def test_a_redis_that_has_gone_back_sweeps_nothing(redis, blobs, became, monkeypatch, caplog):
    client = redis.client(redis.nodes[0])
    async with direct(redis.url, blobs=blobs) as caller:
        await caller.create("old", SIZE)
        await sweep(caller, monkeypatch)
        copy = {key: client.dump(key) for key in redis.all_keys()}
        await caller.create("new", SIZE)
        await sweep(caller, monkeypatch)
        client.flushall()
        for key, dump in copy.items() if became != "empty" else ():
            client.restore(key, 0, dump, replace=True)
        await sweep(caller, monkeypatch)
        assert len(await stored_ids(caller)) == 2
        assert "no blob is swept" in caplog.text


@pytest.mark.parametrize("blobs", ["s3"], indirect=True)
@pytest.mark.parametrize("fault", ["down", "slow"])
@synchronously
async def test_while_s3_is_away_large_writes_fail_and_change_nothing(
    redis, blobs, fault, request, monkeypatch
):
    server = request.getfixturevalue("s3")
    monkeypatch.setattr(s3, "TIMEOUT_S", 1)
    monkeypatch.setattr(s3, "_RETRY_S", 0.5)
    async with streams(redis.url, blobs=blobs) as caller:
        await caller.create("s", SIZE)
        await caller.create("cold", SIZE)
        forget(caller, "cold")
        server.kill() if fault == "down" else server.process.send_signal(signal.SIGSTOP)
        try:
            for call in (caller.step("s", SIZE, key="k"), caller.read("cold")):
                with pytest.raises(errors.Unavailable, match="s3://"):
                    await call
            assert await caller.read("s") == 0
            await caller.create("small")
        finally:
            await asyncio.to_thread(server.start) if fault == "down" else server.process.send_signal(
                signal.SIGCONT
            )
        assert value(await caller.step("s", SIZE, key="k")) == 1


@synchronously
async def test_an_idle_session_is_compacted_even_if_no_worker_holds_it(redis, blobs, monkeypatch):
    monkeypatch.setattr(snapshots, "COMPACT_S", 0.5)
    prefix = keys.session("s")
    async with direct(redis.url, blobs=blobs) as caller:
        await caller.create("s", SIZE)
        await caller.step("s", SIZE)
        forget(caller)
        await until(lambda: not redis.ask(redis.nodes[0], "LLEN", prefix + keys.LOG))
        assert redis.ask(redis.nodes[0], "ZCARD", prefix + keys.BLOBS) == 1
        assert redis.ask(redis.nodes[0], "HGET", prefix + keys.HEAD, "compact_at") == b"0"
        forget(caller)
        assert await caller.read("s") == 1


@synchronously
async def test_a_busy_federated_session_does_not_keep_old_contributions(redis, monkeypatch):
    monkeypatch.setattr(snapshots, "COMPACT_S", 0.5)
    secret = np.array([0.123456789])
    async with direct(redis.url) as caller:
        await caller.call("create", "s", {"federation": {"quorum": 100_000}}, {"w": np.zeros(1)})
        client = 0
        give_up = time.monotonic() + 60
        while client == 0 or secret.tobytes() in b"".join(
            redis.ask(redis.nodes[0], "LRANGE", keys.session("s") + keys.LOG, 0, -1)
        ):
            delta = {"@deltas/w": secret + client}
            await caller.call("contribute", "s", {"client": str(client), "base_version": 0}, delta)
            client += 1
            await asyncio.sleep(0.1)
            assert time.monotonic() < give_up
        assert 1 < client < 100


@synchronously
async def test_sparse_steps_on_a_large_table_do_not_fill_redis(redis, tmp_path):
    rows = np.arange(400)
    steps = 260
    async with direct(redis.url, blobs=str(tmp_path / "blobs")) as caller:
        await caller.call(
            "create", "s", {"optimizer": {"name": "sgd", "lr": 1}}, {"w": np.zeros((100_000, 64), "f4")}
        )
        for _ in range(steps):
            await caller.call("step", "s", {}, {"w": np.full((400, 64), -1, "f4"), "@rows/w": rows})
        assert redis.info(redis.nodes[0], "memory")["used_memory"] < 0.9 * steps * 400 * 64 * 4
        forget(caller)
        assert value(await caller.call("read", "s", {}, {"@rows/w": rows})) == steps


@synchronously
async def test_a_reused_file_keeps_nothing_of_its_last_blob(redis, tmp_path):
    async with direct(redis.url, blobs=str(tmp_path / "blobs")) as caller:
        inodes = []
        for size, byte in ((1 << 20, 0xAA), ((1 << 20) - 10_000, 0x11)):
            data = buffers.allocate(size)
            data[:] = byte
            payload = Payload(caller.fleet.blobs, "s", data)
            path = Path(tmp_path / "blobs" / (await payload.stage()).id)
            inodes.append(os.stat(path).st_ino)
            assert set(path.read_bytes()) <= {byte, 0}
            payload.offers = 0
            await payload.discard()
        assert inodes[0] == inodes[1]


@synchronously
async def test_a_foreign_file_among_the_spares_stops_no_upload(redis, tmp_path):
    async with direct(redis.url, blobs=str(tmp_path / "blobs")) as caller:
        (tmp_path / "blobs" / "spare" / ".nfs0001").touch()
        await caller.create("s", SIZE)
        assert value(await caller.step("s", SIZE)) == 1


@synchronously
async def test_a_file_that_fails_both_to_sync_and_to_close_fails_its_upload(tmp_path, monkeypatch):
    """NFS reports a failed write again as the file is closed."""
    close = os.close
    failed = []

    def failing_sync(file):
        failed.append(file)
        raise OSError(errno.ENOSPC, "full")

    def failing_close(file):
        close(file)
        if file in failed:
            failed.remove(file)
            raise OSError(errno.ENOSPC, "full")

    monkeypatch.setattr(folder, "_sync_data", failing_sync)
    monkeypatch.setattr(os, "close", failing_close)
    upload = folder.Folder(str(tmp_path)).upload("blob", buffers.allocate(SIZE), urgent=True)
    upload.advance(SIZE)
    with pytest.raises(errors.NoRoom):
        await asyncio.wait_for(upload.finish(), 30)


@synchronously
async def test_no_deadline_outlives_its_round_or_its_session(redis):
    def deadlines():
        return redis.ask(redis.nodes[0], "ZCARD", keys.DEADLINES)

    async def contribute(client, version):
        await caller.call("contribute", "s", {"client": client, "base_version": version}, {"w": np.ones(1)})

    async with direct(redis.url) as caller:
        for end in (
            {"verb": "delete"},
            {"verb": "create", "body": {"federation": {}}, "if_exists": "replace"},
        ):
            await caller.call(
                "create", "s", {"federation": {"quorum": 2, "deadline_s": 1e9}}, {"w": np.zeros(1)}
            )
            for client, version in (("a", 0), ("b", 0), ("a", 1)):
                await contribute(client, version)
            await until(lambda: deadlines() == 1)
            forget(caller)
            await caller.call(name="s", **end)
            await until(lambda: deadlines() == 0)


@pytest.mark.parametrize("has_noticed", [False, True])
@synchronously
async def test_on_a_full_redis_a_round_that_is_due_does_not_stop_reads(redis, has_noticed):
    async with direct(redis.url) as caller:
        federation = {"quorum": 2, "min_clients": 1, "deadline_s": 0.3}
        await caller.call("create", "s", {"federation": federation}, {"w": np.zeros(1)})
        await caller.call("contribute", "s", {"client": "a", "base_version": 0}, {"w": np.ones(1)})
        redis.ask(redis.nodes[0], "CONFIG", "SET", "maxmemory", 1)
        time.sleep(0.3)  # The loop stands still, so the read is the first to find the round due.
        if has_noticed:
            await caller.fleet.link.free_bytes()
        assert await caller.read("s") == 0
        for verb in ("checkpoint", "backup"):
            assert (await caller.call(verb, "s")).status == 200
        redis.ask(redis.nodes[0], "CONFIG", "SET", "maxmemory", 0)
        assert value(await caller.fleet.reads.after("s", None, 0, 60)) == 1
