"""Threads for work that may compute ε. That can take seconds, for which no other session must wait."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from gradwire_workers.backends import Backend

_THREADS = ThreadPoolExecutor(32, "gradwire-accounting")


async def run[T](backend: Backend, work: Callable[[], T]) -> T:
    def on_device() -> T:
        with backend.device():
            return work()

    return await asyncio.wrap_future(_THREADS.submit(on_device))
