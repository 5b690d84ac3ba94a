"""An Adam step through a remote worker, beside one in the server: `python -m benchmarks.remote [SIZE...]`."""

import argparse
import tempfile
from contextlib import ExitStack
from pathlib import Path

from benchmarks import models
from benchmarks.timing import report, timed
from tests.support.processes import Server, Worker

_MOST_TIMES_SLOWER = 2.5


def measure(size, remote, seconds):
    """Both ways use the built-in Redis and its folder, so that only the dispatch differs."""
    gradients = models.tensors(size)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        server = stack.enter_context(Server(folder, *(["--no-worker"] if remote else [])))
        if remote:
            stack.enter_context(
                Worker(
                    folder / "worker.log",
                    f"unix://{server.data}/redis/redis.sock",
                    "--blobs",
                    server.data / "blobs",
                )
            )
        client = stack.enter_context(server.client())
        session = client.create("bench", optimizer={"name": "adam"}, parameters=gradients)
        timing = timed(lambda: session.step(gradients), seconds, least=30, warm_s=3)
        session.delete()
    return timing


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=[*models.FLAT])
    parser.add_argument("--seconds", type=float, default=8.0)
    arguments = parser.parse_args()
    for size in arguments.sizes:
        remote, local = (measure(size, way, arguments.seconds) for way in (True, False))
        report("SDK step, remote worker", size, remote, local, "in-process", 1 / _MOST_TIMES_SLOWER)


if __name__ == "__main__":
    main()
