"""Data that goes missing or bad in Redis, and caches that have fallen behind it."""

import asyncio

import numpy as np
import pytest

from gradwire import codec, errors
from gradwire_workers.contract import Command
from gradwire_workers.dispatch import large_replies, mailbox
from gradwire_workers.redis import keys
from gradwire_workers.store.blobs.payload import Payload
from tests.support.fleets import DISPATCHERS, Caller, direct, streams, synchronously, until, value, worker
from tests.support.topologies import Standalone

SIZE = 300_000  # two chunks


@pytest.fixture(scope="module")
def redis(tmp_path_factory):
    with Standalone(tmp_path_factory.mktemp("redis")) as running:
        yield running


def chunks(redis, name):
    return [key for key in redis.all_keys() if key.startswith(keys.session(name) + keys.CHUNK)]


DAMAGE = {
    "missing chunk": lambda client, prefix, chunk: client.delete(chunk),
    "flipped bit": lambda client, prefix, chunk: (
        client.setbit(chunk, 9000, 1 - client.getbit(chunk, 9000)) + 1
    ),
    "short chunk": lambda client, prefix, chunk: client.set(chunk, client.get(chunk)[:-4]),
    "missing head token": lambda client, prefix, chunk: client.hdel(prefix + keys.HEAD, "head"),
    "bad deadline": lambda client, prefix, chunk: client.hset(prefix + keys.HEAD, "deadline", "soon"),
    "missing entry": lambda client, prefix, chunk: client.rpop(prefix + keys.LOG),
    "bad entry": lambda client, prefix, chunk: client.lset(
        prefix + keys.LOG, -1, client.lindex(prefix + keys.LOG, -1)[:-1]
    ),
}


@pytest.mark.parametrize("connect", DISPATCHERS)
@pytest.mark.parametrize("damage", DAMAGE)
@synchronously
async def test_damage_is_reported_and_the_session_can_be_replaced(redis, name, connect, damage):
    async with direct(redis.url) as writer:
        await writer.create(name, SIZE)
        saved = (await writer.call("checkpoint", name)).body
        await writer.step(name, SIZE)
        writer.fleet._engine._cache.drop(name)  # or its last snapshot would mend the damage
    assert DAMAGE[damage](redis.client(redis.nodes[0]), keys.session(name), chunks(redis, name)[0])

    async with connect(redis.url) as caller:
        for call in (caller.read(name), caller.step(name, SIZE)):
            with pytest.raises(errors.Damaged, match=name):
                await call
        restore = Command("restore", name, if_exists="replace")
        assert (await caller.fleet.submit(restore, caller.fleet.payload(name, saved))).status == 201
        assert value(await caller.step(name, SIZE, 5)) == 5
        await caller.call("delete", name)
        await until(lambda: not any(keys.session(name) in key for key in redis.all_keys()))


@synchronously
async def test_a_session_with_no_head_does_not_spoil_its_name(redis, name):
    async with direct(redis.url) as caller:
        await caller.create(name)
        assert redis.ask(redis.nodes[0], "DEL", keys.session(name) + keys.HEAD)
        await caller.create(name)
        caller.fleet._engine._cache.drop(name)
        assert value(await caller.step(name)) == 1


@pytest.mark.parametrize("connect", DISPATCHERS)
@synchronously
async def test_an_upload_that_redis_evicts_never_applies_in_part(redis, name, connect, monkeypatch):
    real = Payload.finish
    evicted = []

    async def evicting(payload):
        calls = await real(payload)
        if not evicted:
            client = redis.client(redis.nodes[0])
            evicted.extend(key for key in chunks(redis, name) if client.ttl(key) > 0 and client.delete(key))
        return calls

    async with connect(redis.url) as caller:
        await caller.create(name, SIZE)
        monkeypatch.setattr(Payload, "finish", evicting)
        assert value(await caller.step(name, SIZE)) == 1
        assert evicted
    async with direct(redis.url) as caller:
        assert await caller.read(name) == 1


@pytest.mark.parametrize("lost", [mailbox.Order, mailbox.Answer, mailbox.Pull])
@synchronously
async def test_lost_mail_is_sent_again(redis, name, lost, monkeypatch):
    real = mailbox.send
    dropped = []

    async def losing(link, receiver, mail):
        if isinstance(mail, lost) and not dropped:
            return dropped.append(mail)
        return await real(link, receiver, mail)

    async with streams(redis.url) as caller:
        await caller.create(name, SIZE)
        monkeypatch.setattr(mailbox, "send", losing)
        assert value(await caller.step(name, SIZE)) == 1
        assert dropped


@synchronously
async def test_a_reply_whose_piece_is_repeated_is_fetched_again(redis, name, monkeypatch):
    size = 3 * large_replies._WINDOW_BYTES // 4  # more than Redis would buffer for a subscriber
    async with streams(redis.url) as caller:
        await caller.call(
            "create", name, {"optimizer": {"name": "sgd"}}, {"w": np.arange(size, dtype=np.float32)}
        )
        link = caller.workers[0].link
        repeated = []
        real = link.transfer

        async def repeating(prefix, *calls):
            if calls[0][0] == b"SPUBLISH" and not repeated:
                repeated.append(await real(prefix, *calls))
            return await real(prefix, *calls)

        monkeypatch.setattr(link, "transfer", repeating)
        reply = await caller.call("read", name)
        assert repeated == [[1]]
        assert np.array_equal(codec.decode(reply.body)[1]["w"], np.arange(size))
        await caller.call("delete", name)


@synchronously
async def test_two_workers_that_both_think_they_own_a_session_agree(redis, name):
    async with worker(redis.url) as one, worker(redis.url) as two:
        for fleet in (one, two):
            fleet._router = fleet._engine  # past the routing, which would choose one of them
        first = Caller(one)
        second = Caller(two)
        await first.create(name)
        for version in range(1, 7, 2):
            assert value(await first.step(name, key=f"k{version}")) == version
            assert value(await second.call("read", name)) == version
            assert (await second.step(name, key=f"k{version}")).fields["replayed"]
            await second.step(name)
            # The first one's cache would call this base current, and the next one stale.
            with pytest.raises(errors.Stale):
                await first.call("step", name, {"base_version": version}, {"w": np.ones(4)})
        await second.call("delete", name)
        async with asyncio.timeout(60):
            while await first.total("resident_bytes"):
                await asyncio.sleep(0.05)
