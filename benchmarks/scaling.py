"""The server's CPU time and memory at a usual size and at ten times that: `python -m benchmarks.scaling`.

Name some of the dimensions to run only those. CPU time includes the built-in Redis. Memory is the peak of the
server's process above its level after a warm-up.
"""

import asyncio
import sys
import tempfile
import threading
from contextlib import contextmanager

import numpy as np
import orjson
import psutil

import gradwire
from tests.support.processes import Server

MOST = 15  # a ratio above this is superlinear; the margin over ten is for caches and noise
_FLOOR_S, _FLOOR_MB = 0.05, 10  # below these, a measurement is mostly noise
ADAM = {"name": "adam"}


def life(server, client, model, phase):
    with phase("create"):
        session = client.create("a", optimizer=ADAM, parameters=model, if_exists="replace")
    with phase("10 steps"):
        for _ in range(10):
            session.step(model)
    body = orjson.dumps({"gradients": model}, option=orjson.OPT_SERIALIZE_NUMPY)
    with phase("2 JSON steps"), server.http() as http:
        for _ in range(2):
            http.post("/v1/sessions/a/step", content=body).raise_for_status()
    with phase("status, read, PATCH"):
        session.status(), session.parameters(), session.configure(optimizer={"lr": 0.1})
    with phase("checkpoint, restore, delete"):
        client.restore("b", session.checkpoint()).delete()


def parameters(server, client, count, phase):
    life(server, client, {"w": np.random.default_rng(0).standard_normal(count, np.float32)}, phase)


def tensors(server, client, count, phase):
    life(server, client, {f"layers.{i}.weight": np.ones(16, np.float32) for i in range(count)}, phase)


def sessions(server, client, count, phase):
    model = {"w": np.ones(1000, np.float32)}
    with phase("create"):
        made = [client.create(f"s{i}", optimizer=ADAM, parameters=model) for i in range(count)]
    with phase("3 steps each, at once"):
        together(server, count, lambda c, i: c.session(f"s{i}").step(model), times=3)
    with phase("list"):
        assert len(client.sessions(search="s")) == count
    with phase("delete"):
        for session in made:
            session.delete()


def clients(server, client, count, phase):
    model = {"w": np.ones(10_000, np.float32)}
    shared = client.create("a", optimizer=ADAM, parameters=model, if_exists="replace")
    with phase("3 steps each, one session"):
        together(server, count, lambda c, i: c.session(shared.name).step(model), times=3)
    for aggregator in ("mean", "median"):
        federation = {"quorum": count, "aggregator": {"name": aggregator}}
        trial = client.create("f", federation=federation, parameters=model, if_exists="replace")

        async def take_part(c, i):
            await c.session("f").submit(parameters=model, client=f"site-{i}", base_version=0)
            await c.session("f").parameters(after=0)

        with phase(f"a round by {aggregator}"):
            together(server, count, take_part)
    with phase("tokens"):
        for i in range(count):
            trial.create_token(f"site-{i}")
        trial.tokens()


def together(server, count, work, times=1):
    async def run():
        async with gradwire.AsyncClient(server.url) as client:
            for _ in range(times):
                await asyncio.gather(*(work(client, i) for i in range(count)))

    asyncio.run(run())


USUAL = {parameters: 1_000_000, tensors: 2_000, sessions: 200, clients: 90}


def measure(work, count):
    """CPU seconds by phase, and the peak of memory in MB."""
    spent = {}
    with tempfile.TemporaryDirectory() as folder, Server(folder) as server, server.client() as client:
        process, redis = psutil.Process(server.process.pid), server.redis_process()

        def cpu_s():
            return sum(sum(each.cpu_times()[:2]) for each in (process, redis))

        @contextmanager
        def phase(name):
            before = cpu_s()
            yield
            spent[name] = cpu_s() - before

        def watch():
            while not done.wait(0.01):
                memory.append(process.memory_info().rss)

        work(server, client, 10, phase)
        while process.cpu_percent(0.5) > 5:  # kernels compile in the background
            pass
        memory, done = [process.memory_info().rss], threading.Event()
        threading.Thread(target=watch, daemon=True).start()
        work(server, client, count, phase)
        done.set()
    return spent, (max(memory) - memory[0]) / 1e6


def main(chosen):
    ratios = []
    for work, count in USUAL.items():
        if work.__name__ in chosen or not chosen:
            (small, small_mb), (large, large_mb) = measure(work, count), measure(work, 10 * count)
            print(f"{work.__name__}: {count:,} and {10 * count:,}")
            rows = [(name, small[name], large[name], _FLOOR_S, "s") for name in small]
            for name, low, high, floor, unit in [*rows, ("memory", small_mb, large_mb, _FLOOR_MB, "MB")]:
                ratios.append(high / max(low, floor))
                mark = "  SUPERLINEAR" if ratios[-1] > MOST else ""
                print(f"  {name:<30}{low:8.2f}{high:9.2f} {unit:<3}{ratios[-1]:6.1f}x{mark}", flush=True)
    return max(ratios) > MOST


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
