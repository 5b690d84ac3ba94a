"""The SDK's round trip for one Adam step, beside the rival's: `python -m benchmarks.steps [SIZE...]`."""

import argparse
import tempfile
import threading
from contextlib import contextmanager

import psutil

from benchmarks import models, rival
from benchmarks.timing import report, timed
from tests.support.processes import Server

# Enough steps for several snapshots, and for Redis to rewrite its file.
_LEAST_STEPS = {"disk": 80, "memory": 30}
_SECONDS = 8.0


@contextmanager
def peak_memory(*processes):
    """Yields a list that ends up holding each process's highest resident size."""
    peaks, done = [0] * len(processes), threading.Event()

    def watch():
        while not done.wait(0.2):
            peaks[:] = [max(peak, p.memory_info().rss) for peak, p in zip(peaks, processes, strict=True)]

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield peaks
    finally:
        done.set()
        watcher.join()


def ours(size, durability):
    """The timing, and a line on memory."""
    gradients, flags = models.tensors(size), ("--durability", durability)
    with tempfile.TemporaryDirectory() as folder, Server(folder, *flags) as server, server.client() as client:
        session = client.create("bench", optimizer={"name": "adam"}, parameters=gradients)
        with peak_memory(psutil.Process(server.process.pid), server.redis_process()) as peaks:
            timing = timed(lambda: session.step(gradients), _SECONDS, _LEAST_STEPS[durability], warm_s=3)
        state, rewrites = session.status()["state_bytes"], server.redis().info("persistence")["aof_rewrites"]
        session.delete()
    served, redis = (f"{peak / 1e6:.0f} MB" for peak in peaks)
    bounds = f"{(3 * state + 300e6) / 1e6:.0f} and {(6 * state + 50e6) / 1e6:.0f}"
    return (
        timing,
        f"    server {served}, Redis {redis} (bounds {bounds}); {timing.calls} steps, {rewrites} rewrites",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=[*models.FLAT, *models.PUBLISHED])
    parser.add_argument("--durability", nargs="*", default=["disk", "memory"], choices=["disk", "memory"])
    arguments = parser.parse_args()
    for durability in arguments.durability:
        durable = durability == "disk"
        for size in arguments.sizes:
            timing, memory = ours(size, durability)
            theirs = rival.measure(size, durable, seconds=_SECONDS, least=10)
            against = "torch RPC, saving" if durable else "torch RPC"
            report(f"SDK step, {durability}", size, timing, theirs, against, 2.0 if durable else 1.0)
            print(memory, flush=True)


if __name__ == "__main__":
    main()
