"""More sessions than memory, sessions that are too large, and a device that runs out."""

import asyncio
import gc
import os
import threading

import pytest

from gradwire import errors
from gradwire_workers.backends.cpu.numpy_backend import NumpyBackend
from gradwire_workers.redis import keys
from tests.support.fleets import DISPATCHERS, direct, streams, synchronously, until, value

MEGABYTE = 250_000  # elements
both = pytest.mark.parametrize("connect", DISPATCHERS)


@both
@synchronously
async def test_the_least_recently_used_leave_and_come_back(connect, redis):
    async with connect(redis.url, 2_500_000) as caller:
        for name in "ab":
            await caller.create(name, MEGABYTE)
        await caller.step("a", MEGABYTE)
        await caller.create("c", MEGABYTE)
        await caller.step("a", MEGABYTE)
        await caller.step("b", MEGABYTE)  # the one that had left
        await until_figure(caller, "writes", 6)
        assert [await caller.total(figure) for figure in ("loads", "evictions", "sessions")] == [1, 2, 2]
        assert [await caller.read(name) for name in "abc"] == [2, 1, 0]


async def until_figure(caller, figure, wanted):
    async with asyncio.timeout(60):
        while await caller.total(figure) != wanted:
            await asyncio.sleep(0.05)


@synchronously
async def test_a_session_that_never_pauses_makes_way_for_another(redis):
    async with direct(redis.url, 1_500_000) as caller:
        for name in ("waiting", "hot"):
            await caller.create(name, MEGABYTE)
        hot = [asyncio.create_task(caller.step("hot", MEGABYTE)) for _ in range(30)]
        await hot[0]
        assert value(await caller.step("waiting", MEGABYTE)) == 1
        assert not hot[-1].done()
        assert sorted(map(value, await asyncio.gather(*hot))) == list(range(1, 31))


@synchronously
async def test_logs_stay_short_while_sessions_evict_each_other(redis):
    async with direct(redis.url, 1_500_000) as caller:
        for name in "ab":
            await caller.create(name, MEGABYTE)
        for _ in range(15):
            await asyncio.gather(*(caller.step(name, MEGABYTE) for name in "ab"))
            assert redis.ask(redis.nodes[0], "LLEN", keys.session("a") + keys.LOG) <= 6


@both
@synchronously
async def test_a_session_that_can_never_fit_gets_507(connect, redis):
    async with connect(redis.url, 2_500_000) as caller:
        await caller.create("small")
        with pytest.raises(errors.NoRoom, match="--memory"):
            await caller.create("large", MEGABYTE, "adam")  # its state makes it three times as large
        assert [found["name"] for found in (await caller.fleet.sessions("", "", 9))["sessions"]] == ["small"]
        assert value(await caller.step("small")) == 1


@synchronously
async def test_a_session_goes_to_the_worker_that_it_fits(redis):
    async with streams(redis.url, 500_000, 20_000_000) as caller:
        for name in "abc":
            await caller.create(name, MEGABYTE)
            assert value(await caller.step(name, MEGABYTE)) == 1


@synchronously
async def test_receipts_count_as_memory(redis):
    async with direct(redis.url) as caller:
        await caller.create("s")
        before = await caller.total("resident_bytes")
        await asyncio.gather(*(caller.step("s", key=f"key-{i}") for i in range(100)))
        assert await caller.total("resident_bytes") > before + 100 * len("key-0")


@both
@synchronously
async def test_running_out_of_memory_fails_one_request(connect, redis, monkeypatch):
    real = NumpyBackend.run
    launches = []

    def run(backend, updates):
        finite = real(backend, updates)  # so that the failure leaves spoiled arrays behind
        if any(update.gradient[0] == -13 for update in updates):
            launches.append(len(updates))
            raise MemoryError
        return finite

    monkeypatch.setattr(NumpyBackend, "run", run)
    async with connect(redis.url) as caller:
        names = [f"s{i}" for i in range(8)]
        await asyncio.gather(*map(caller.create, names))
        steps = (caller.step(name, by=13 if name == "s3" else 1) for name in names)
        replies = await asyncio.gather(*steps, return_exceptions=True)
        assert launches[0] > 1 or connect is streams
        assert isinstance(replies.pop(3), errors.NoRoom)
        assert [*map(value, replies)] == [1] * 7
        assert value(await caller.step("s3")) == 1


@both
@synchronously
async def test_large_sessions_do_not_stall_small_ones(connect, redis, monkeypatch):
    real = NumpyBackend.run
    entered = []
    proceed = threading.Event()

    def run(backend, updates):
        if any(update.gradient.size > MEGABYTE for update in updates):
            entered.append(True)
            assert proceed.wait(60)
        return real(backend, updates)

    monkeypatch.setattr(NumpyBackend, "run", run)
    async with connect(redis.url) as caller:
        await caller.create("small")
    async with connect(redis.url) as caller:  # which has yet to load it
        for name in "abcd":
            await caller.create(name, 5 * MEGABYTE)
        large = [asyncio.create_task(caller.step(name, 5 * MEGABYTE)) for name in "abcd"]
        await until(lambda: len(entered) == 4)
        assert [value(await caller.step("small")) for _ in range(3)] == [1, 2, 3]
        assert not any(task.done() for task in large)
        proceed.set()
        assert [*map(value, await asyncio.gather(*large))] == [1] * 4


@both
@synchronously
async def test_a_full_redis_refuses_writes_and_still_reads_and_deletes(connect, redis):
    async with connect(redis.url) as caller:
        (node,) = redis.nodes
        redis.ask(node, "CONFIG", "SET", "maxmemory", "30mb")
        made = []
        with pytest.raises(errors.NoRoom, match="maxmemory"):
            for name in map(str, range(40)):
                await caller.create(name, MEGABYTE)
                made.append(name)
        await caller.call("delete", made.pop())
        await caller.call("delete", made.pop())
        await caller.step("0", MEGABYTE, key="k")

        redis.ask(node, "CONFIG", "SET", "maxmemory", "15mb")
        with pytest.raises(errors.NoRoom):
            await caller.step("0", MEGABYTE)
        try:
            assert (await caller.step("0", MEGABYTE, key="k")).fields["replayed"]
        except errors.Unavailable as error:
            assert "the write applied" in error.detail
        assert await caller.read("0") == 1
        for name in made[1:]:
            assert (await caller.call("delete", name)).status == 204
        assert value(await caller.step("0", MEGABYTE)) == 2


@both
@synchronously
async def test_sessions_that_come_and_go_leave_nothing(connect, redis):
    """`CHURN=10000` is the full size."""

    async def churn(caller, first, count):
        async def lives(start):
            for i in range(start, first + count, 20):
                size = 10_000 if i % 10 == 0 else 4
                await caller.create(f"s{i}", size)
                await caller.step(f"s{i}", size, key="k")
                await caller.read(f"s{i}")
                await caller.call("delete", f"s{i}")

        await asyncio.gather(*map(lives, range(first, first + 20)))
        await until(lambda: redis.all_keys() == [keys.FLEET + keys.WORKERS])
        await until_figure(caller, "resident_bytes", 0)
        gc.collect()
        stats = redis.info(redis.nodes[0], "memory")
        return len(gc.get_objects()), stats["used_memory_dataset"]

    async with connect(redis.url) as caller:
        count = int(os.environ.get("CHURN", 400))
        before = await churn(caller, 0, 100)
        after = await churn(caller, 100, count)
    print(f"{count} sessions: Python objects and Redis's bytes went from {before} to {after}")
    assert after[0] - before[0] < 400  # one object for each session would exceed this
    assert after[1] - before[1] < 1 << 20
