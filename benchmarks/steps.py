"""The SDK's round trip for one Adam step, beside the rival's: `python -m benchmarks.steps [SIZE...]`."""

import argparse
import tempfile
import threading
from contextlib import contextmanager

import psutil

from benchmarks import disk, models, rival
from benchmarks.timing import report, timed
from tests.support import stores
from tests.support.processes import Server

_LEAST_STEPS = 100  # Enough for several snapshots, and for a p99 that has one in it.
_SECONDS = 8.0
# How many times as fast as the rival that saves a step must be, with the blobs in a folder.
_TARGETS = {"1k": 2.5, "100k": 2.5, "1M": 2.5}
_LARGE_TARGET = 4.0


@contextmanager
def peaks_of(*gauges):
    """Yields a list that ends up holding each gauge's highest value."""
    peaks, done = [0] * len(gauges), threading.Event()

    def watch():
        while not done.wait(0.2):
            peaks[:] = [max(peak, gauge()) for peak, gauge in zip(peaks, gauges, strict=True)]

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield peaks
    finally:
        done.set()
        watcher.join()


def ours(size, store, least):
    """The timing, and a line on memory and disk."""
    gradients = models.tensors(size)
    with (
        tempfile.TemporaryDirectory() as folder,
        stores.running("redis" if store == "memory" else store, f"{folder}/data") as blobs,
        Server(folder, "--blobs", blobs, "--durability", "memory" if store == "memory" else "disk") as server,
        server.client() as client,
    ):
        session = client.create("bench", optimizer={"name": "adam"}, parameters=gradients)
        processes = (psutil.Process(server.process.pid), server.redis_process())
        gauges = [lambda process=process: process.memory_info().rss for process in processes]
        with peaks_of(*gauges, lambda: disk.used_bytes(server.data)) as peaks:
            timing = timed(lambda: session.step(gradients), _SECONDS, least, warm_s=3)
        state = session.status()["state_bytes"]
        session.delete()
    served, redis, stored = (f"{peak / 1e6:,.0f} MB" for peak in peaks)
    return timing, f"    state {state / 1e6:,.0f} MB; at most: server {served}, Redis {redis}, disk {stored}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=[*models.FLAT, *models.PUBLISHED])
    parser.add_argument("--blobs", nargs="*", default=["folder", "redis"], choices=[*stores.STORES, "memory"])
    parser.add_argument("--steps", type=int, default=_LEAST_STEPS)
    arguments = parser.parse_args()
    for size in arguments.sizes:
        saving, plain = (rival.measure(size, saves, seconds=_SECONDS, least=10) for saves in (True, False))
        for store in arguments.blobs:
            timing, peaks = ours(size, store, arguments.steps)
            is_default = store == "folder"
            target = _TARGETS.get(size, _LARGE_TARGET) if is_default else None
            report(f"SDK step, {store}", size, timing, saving, "torch RPC, saving", target)
            target = 1.0 if is_default and size not in _TARGETS else None
            report(f"SDK step, {store}", size, timing, plain, "torch RPC, saving nothing", target)
            print(peaks, flush=True)
        gradient_bytes = sum(tensor.nbytes for tensor in models.tensors(size).values())
        report("the disk alone, for a gradient", size, disk.write_time(gradient_bytes))


if __name__ == "__main__":
    main()
