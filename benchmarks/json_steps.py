"""A JSON step at 1M numbers against a bare orjson parse and print: `python -m benchmarks.json_steps`.

Both are CPU time. Ours is the whole step in the server's process: HTTP, the optimizer and the log included.
"""

import tempfile
import time

import numpy as np
import orjson
import psutil

from benchmarks.timing import report
from tests.support.processes import Server

STEPS = 20


def cpu_ms(call, clock):
    for _ in range(5):
        call()
    start = clock()
    for _ in range(STEPS):
        call()
    return 1e3 * (clock() - start) / STEPS


def compare(server, client, http, shape):
    w, process = np.random.default_rng(0).normal(size=shape), psutil.Process(server.process.pid)
    client.create("json", optimizer={"name": "adam"}, parameters={"w": w}, if_exists="replace")
    body = orjson.dumps({"gradients": {"w": w.tolist()}})

    def step():
        return http.post("/v1/sessions/json/step", content=body).raise_for_status()

    reply = orjson.loads(step().content)
    ours = cpu_ms(step, lambda: sum(process.cpu_times()[:2]))
    bare = cpu_ms(lambda: (orjson.loads(body), orjson.dumps(reply)), time.process_time)
    report("JSON step, CPU time", " x ".join(map(str, shape)), ours, bare, "bare orjson", 0.5)


def main():
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(folder) as server,
        server.client() as client,
        server.http() as http,
    ):
        for shape in ((1_000_000,), (1000, 1000), (250_000, 4)):
            compare(server, client, http, shape)


if __name__ == "__main__":
    main()
