"""The contract of a blob store. A new store is its file, and a row in `STORES`."""

from contextlib import asynccontextmanager

import numpy as np
import pytest

from gradwire_workers.redis.durability import connect
from gradwire_workers.store.blobs import payload
from gradwire_workers.store.blobs.base import Unreadable
from gradwire_workers.store.blobs.payload import Payload
from gradwire_workers.store.blobs.redis import RedisBlobs
from tests.support.fleets import synchronously
from tests.support.processes import Redis

STORES = {"redis": lambda link, folder: RedisBlobs(link)}


@pytest.fixture(params=STORES)
def opened(request, tmp_path):
    @asynccontextmanager
    async def open_store():
        link = await connect(redis.url, "disk")
        try:
            yield link, STORES[request.param](link, tmp_path)
        finally:
            await link.close()

    with Redis(tmp_path / "redis") as redis:
        yield open_store


@pytest.mark.parametrize("size", [40_000, (1 << 20) - 64, 5_000_001])
@synchronously
async def test_a_blob_comes_back_whole_until_it_is_discarded(opened, size):
    data = np.random.default_rng(0).integers(0, 256, size, np.uint8)
    async with opened() as (link, store):
        body = Payload(store, "s", data)
        body.advance(size // 3)
        blob = await body.stage(link)
        np.testing.assert_array_equal(await payload.load(store, "s", blob), data)
        await body.discard()
        with pytest.raises(Unreadable):
            await payload.load(store, "s", blob)
