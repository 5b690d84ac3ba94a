"""The built-in Redis keeps memory for reuse, gives back what stays unused, and sizes its file by its data."""

import asyncio

import pytest
import redis

from gradwire_service.redis_server import process, upkeep
from tests.support.processes import eventually

MIB = 1 << 20


def beside_redis(folder, check):
    async def run():
        async with process.run(folder, persistent=True, holds_blobs=True) as url:
            with redis.Redis.from_url(url) as client:
                await asyncio.to_thread(check, client)

    asyncio.run(run())


def fill(client, mib):
    for i in range(mib):
        client.set(f"chunk:{i}", bytes(MIB - 64))


def test_freed_memory_is_kept_and_later_given_back(tmp_path, monkeypatch):
    def check(client):
        if "jemalloc" not in client.info("memory")["mem_allocator"]:
            pytest.skip("needs a Redis built with jemalloc")
        assert b"opt.dirty_decay_ms: -1" in client.memory_malloc_stats()
        fill(client, 128)
        eventually(lambda: client.info("memory")["used_memory_rss"] > 128 * MIB)
        client.flushall()
        eventually(lambda: client.info("memory")["used_memory_rss"] < 50 * MIB)

    monkeypatch.setattr(upkeep, "_UNUSED_S", 2)
    beside_redis(tmp_path, check)


def test_the_file_may_grow_with_the_data(tmp_path, monkeypatch):
    def check(client):
        def rewrites():
            return client.info("persistence")["aof_rewrites"]

        written = 0
        while not rewrites():
            fill(client, 8)
            written += 8
            assert written < 2000
        assert written > 12 * 8

    monkeypatch.setattr(upkeep, "_LEAST_REWRITE_BYTES", {True: MIB})

    beside_redis(tmp_path, check)
