"""`gradwire worker`. The heavy imports wait until it runs, so that `--help` is quick."""

import asyncio
import signal
from typing import TYPE_CHECKING, Annotated

from gradwire.errors import Unavailable
from gradwire_workers.runtime import flags, garbage, logs

if TYPE_CHECKING:
    from gradwire_workers.fleet import Options


def worker(
    redis_url: Annotated[str, flags.flag("redis-url", flags.REDIS_URL)],
    blobs: flags.Blobs = None,
    durability: flags.Durability = flags.Level.disk,
    replicas: flags.Replicas = None,
    device: flags.Device = "auto",
    memory: flags.Memory = None,
    log_level: flags.LogLevel = flags.Verbosity.info,
    check: Annotated[
        bool, flags.flag("check", "Only tell by the exit status if one lives on this host.")
    ] = False,
) -> None:
    """Run a worker on one device. It needs only an outbound connection to Redis."""
    from gradwire_workers.fleet import Options

    logs.configure(log_level)
    if check:
        flags.run(_check(Options(redis_url, "memory", device=None, blobs=blobs)))
    else:
        flags.run(_work(Options(redis_url, durability.value, replicas, device, memory, blobs=blobs)))


async def _check(options: Options) -> None:
    from gradwire_workers.fleet import Fleet, host

    async with Fleet.open(options) as fleet:
        if not any(worker["id"].rsplit("-", 2)[0] == host() for worker in fleet.last_known_workers()):
            raise Unavailable(f"no worker on {host()} has a heartbeat")


async def _work(options: Options) -> None:
    from gradwire_workers.fleet import Fleet

    async with Fleet.open(options) as fleet:
        stop = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        garbage.take_over()
        print(f"gradwire worker {fleet.id}", *fleet.banner(), sep="\n  ", flush=True)
        await stop.wait()
