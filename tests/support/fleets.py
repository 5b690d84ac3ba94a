"""Fleets inside the test's own event loop, on a real Redis. They start in milliseconds, unlike processes."""

import asyncio
import functools
from contextlib import AsyncExitStack, asynccontextmanager

import numpy as np

from gradwire import codec
from gradwire_workers.contract import Command
from gradwire_workers.fleet import Fleet, Options


def synchronously(test):
    @functools.wraps(test)
    def run(*arguments, **options):
        asyncio.run(test(*arguments, **options))

    return run


async def until(condition, timeout_s=60):
    async with asyncio.timeout(timeout_s):
        while not (value := condition()):
            await asyncio.sleep(0.01)
    return value


class Caller:
    """Makes the calls that the service would."""

    def __init__(self, fleet):
        self.fleet = fleet

    async def call(self, verb, name, body=None, tensors=None, **options):
        payload = None if body is None else self.fleet.payload(name, codec.pack(body, tensors or {}))
        return await self.fleet.submit(Command(verb, name, **options), payload)

    async def create(self, name, size=4, rule="sgd", **options):
        settings = {"optimizer": {"name": rule, "lr": 1.0}}
        return await self.call("create", name, settings, {"w": np.zeros(size, np.float32)}, **options)

    async def step(self, name, size=4, by=1.0, **options):
        """Under SGD this adds `by` to every element."""
        return await self.call("step", name, {}, {"w": np.full(size, -by, np.float32)}, **options)

    async def read(self, name):
        return value(await self.fleet.reads.current(name, None))

    async def total(self, figure):
        workers = await self.fleet.workers()
        return sum(worker.get(figure, worker["counts"].get(figure, 0)) for worker in workers)


def value(reply):
    """The one number that all of `w` holds."""
    (number,) = np.unique(codec.decode(reply.body)[1]["w"])
    return number


def worker(url, memory_bytes=None, **options):
    return Fleet.open(Options(url, device="numpy", memory_bytes=memory_bytes, **options))


@asynccontextmanager
async def direct(url, memory_bytes=None, **options):
    """A caller whose process has the only worker."""
    async with worker(url, memory_bytes, **options) as fleet:
        yield Caller(fleet)


@asynccontextmanager
async def streams(url, *memories, **options):
    """A caller with no worker of its own, and a worker for each of `memories`."""
    async with AsyncExitStack() as stack:
        workers = [await stack.enter_async_context(worker(url, m, **options)) for m in memories or [None]]
        caller = Caller(await stack.enter_async_context(Fleet.open(Options(url, device=None, **options))))
        caller.workers = workers
        yield caller


DISPATCHERS = [direct, streams]
