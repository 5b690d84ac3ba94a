"""Each feature, on shapes that nothing was tuned to. Arguments choose among them."""

import asyncio
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import orjson
from ml_dtypes import bfloat16

import gradwire
from benchmarks import models
from benchmarks.timing import report, timed
from tests.support.processes import GRADWIRE, Server

ADAM = {"name": "adam"}
RNG = np.random.default_rng(0)


def steps(client, gradients, step_options=None, **settings):
    session = client.create(
        "bench", parameters=gradients, if_exists="replace", **{"optimizer": ADAM, **settings}
    )
    return timed(lambda: session.step(gradients, **step_options or {}), 4, least=20, warm_s=3)


def once(call):
    start = time.perf_counter()
    call()
    return 1e3 * (time.perf_counter() - start)


def command(server, *arguments):
    subprocess.run([*GRADWIRE, *arguments, "--url", server.url], check=True, capture_output=True)


def tiny_tensors(server, client):
    many = {f"layer{i}.weight": RNG.standard_normal(37, np.float32) for i in range(5000)}
    one = {"w": np.concatenate(list(many.values()))}
    report("5,000 tensors of 37", "185k", steps(client, many), steps(client, one), "one tensor", 1 / 3)
    with server.http() as http:
        timings = []
        for tensors in (many, one):
            client.create("json", optimizer=ADAM, parameters=tensors, if_exists="replace")
            body = orjson.dumps({"gradients": tensors}, option=orjson.OPT_SERIALIZE_NUMPY)
            post = partial(http.post, "/v1/sessions/json/step", content=body)
            timings.append(timed(lambda post=post: post().raise_for_status(), 2, warm_s=0))
    report("5,000 tensors of 37 as JSON", "185k", *timings, "one tensor")


def settings(server, client):
    gradients = {
        f"block{i}.{part}": RNG.standard_normal((250, 250), np.float32) for i in range(24) for part in "ab"
    }
    plain, halves = steps(client, gradients), [{"match": ["*.a"], "optimizer": {"lr": 0.1}}]
    for work, timing in {
        "BF16": lambda: steps(client, {name: g.astype(bfloat16) for name, g in gradients.items()}),
        "F16": lambda: steps(client, {name: g.astype(np.float16) for name, g in gradients.items()}),
        "groups, schedule and clipping": lambda: steps(
            client,
            gradients,
            groups=halves,
            schedule={"name": "exponential", "rate": 0.9, "every": 9},
            clip={"global_norm": 1},
        ),
        "overrides on each step": lambda: steps(
            client, gradients, {"optimizer": {"lr": 0.01}, "groups": halves}
        ),
        "gradient noise": lambda: steps(client, gradients, noise={}),
        "LAMB": lambda: steps(client, gradients, optimizer={"name": "lamb"}),
        "Adafactor": lambda: steps(client, gradients, optimizer={"name": "adafactor"}),
        "Muon": lambda: steps(client, gradients, optimizer={"name": "muon"}),
    }.items():
        report(work, "3M in 48", timing(), plain, "plain Adam", 1 / 1.3 if work == "gradient noise" else None)


def zero_gradients(server, client):
    gradients = models.tensors("100k")
    plain, session, zeros = steps(client, gradients), client.session("bench"), {"w": 0 * gradients["w"]}
    report(
        "2,000 zero gradients", "100k", timed(lambda: session.step(zeros), 0, 2000, 0), plain, "random ones"
    )


def sparse_rows(server, client):
    timings = []
    for rows in (1_000_000, 10_000):
        table = {"e": np.zeros((rows, 64), np.float32)}
        session = client.create(
            "bench", optimizer={"name": "sparseadam"}, parameters=table, if_exists="replace"
        )
        gradients = {"e": RNG.standard_normal((1000, 64), np.float32)}
        # Long enough for the large table's log to fill and be snapshotted.
        timings.append(
            timed(
                lambda s=session, g=gradients, n=rows: s.step(g, rows={"e": RNG.integers(n, size=1000)}),
                least=12_000,
            )
        )
    report("1,000 sparse rows", "1M x 64", *timings, "of 10k x 64", 0.5)


def whole_sessions(server, client):
    for size in ("100k", "25M"):
        gradients, file = models.tensors(size), Path(server.data) / "checkpoint"
        session = client.create("bench", optimizer=ADAM, parameters=gradients, if_exists="replace")
        for _ in range(14):
            session.step(gradients)
        for work, call in {
            "read parameters": session.parameters,
            "save a checkpoint": lambda s=session, f=file: s.save(f),
            "restore a checkpoint": lambda f=file: client.restore("copy", f, if_exists="replace"),
            "gradwire export": partial(command, server, "export", "bench", file, "--force"),
            "gradwire import": partial(command, server, "import", "copy", file, "--if-exists", "replace"),
            "fork": lambda s=session: s.fork("copy", if_exists="replace"),
        }.items():
            report(work, size, timed(call, 1, least=3, warm_s=0))
        client.session("copy").delete()


def listing(server, client):
    async def create():
        async with gradwire.AsyncClient(server.url) as many:
            for start in range(0, 10_000, 100):
                names = (f"run-{number}" for number in range(start, start + 100))
                await asyncio.gather(
                    *(many.create(name, optimizer=ADAM, parameters={"w": [0]}) for name in names)
                )

    report("create sessions", "10,000", once(lambda: asyncio.run(create())))
    report("list sessions", "10,000", timed(client.sessions, 2, least=3, warm_s=0))
    report("gradwire ls", "10,000", timed(partial(command, server, "ls"), 0, least=3, warm_s=0))
    report("search sessions", "10,000", timed(lambda: client.sessions(search="777"), 2, warm_s=0))


def main():
    for measure in (tiny_tensors, settings, zero_gradients, sparse_rows, whole_sessions, listing):
        if measure.__name__ in (sys.argv[1:] or [measure.__name__]):
            with tempfile.TemporaryDirectory() as folder, Server(folder) as server, server.client() as client:
                measure(server, client)


if __name__ == "__main__":
    main()
