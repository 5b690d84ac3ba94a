"""Federated rounds and robust aggregation beside Flower. It needs Flower, and Linux for the memory figures.

A round is FedYogi with no local training. On both sides the clients are threads of one process. Flower's gRPC
server keeps nothing; ours syncs each contribution to disk before it answers.
"""

import argparse
import logging
import multiprocessing
import os
import re
import signal
import socket
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

import gradwire
from benchmarks.timing import report, summary, timed
from gradwire_workers import backends
from gradwire_workers.federation import pieces
from gradwire_workers.federation.settings import Aggregator
from tests.support.processes import Server, eventually, free_port

os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")

# Clients, parameters, and timed rounds.
TARGETS = {"10x1M": 3.0, "10x11M": 6.0}  # Any other size must be twice as fast as Flower.
SIZES = {
    "10x10k": (10, 10_000, 400),
    "10x1M": (10, 1_000_000, 30),
    "100x1M": (100, 1_000_000, 8),
    "10x11M": (10, 11_000_000, 8),
}
STEP = np.float32(0.01)
_SPAWN = multiprocessing.get_context("spawn")


def peak_mb(pid):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def warm(rounds):
    """How many rounds come first: enough for Numba to have compiled."""
    return rounds // 2


def in_threads(count, work):
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(work, range(count)))


def quiet_flower():
    import flwr

    logging.getLogger("flwr").setLevel(logging.CRITICAL)
    return flwr


def flower_clients(port, clients):
    flwr = quiet_flower()
    from flwr.compat.client.app import start_client

    class Client(flwr.client.NumPyClient):
        def fit(self, parameters, config):
            return [parameters[0] + STEP], 10, {}

    def listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    signal.signal = lambda *_: None  # each client sets handlers, which only a main thread may do
    eventually(listening)
    address = f"127.0.0.1:{port}"
    in_threads(
        clients, lambda _: start_client(server_address=address, client=Client().to_client(), insecure=True)
    )


def flower_server(port, clients, size, rounds):
    flwr, ends = quiet_flower(), []

    class Timed(flwr.server.strategy.FedYogi):
        def aggregate_fit(self, server_round, results, failures):
            assert len(results) == clients
            aggregated = super().aggregate_fit(server_round, results, failures)
            ends.append(time.perf_counter())
            return aggregated

    initial = flwr.common.ndarrays_to_parameters([np.zeros(size, np.float32)])
    flwr.server.start_server(
        server_address=f"127.0.0.1:{port}",
        config=flwr.server.ServerConfig(num_rounds=warm(rounds) + rounds),
        strategy=Timed(
            initial_parameters=initial,
            fraction_evaluate=0,
            min_fit_clients=clients,
            min_available_clients=clients,
        ),
    )
    return summary(1e3 * np.diff(ends)[-rounds:]), peak_mb(os.getpid())


def flower_rounds(clients, size, rounds):
    """A round's `Timing`, and the server's peak memory in MB."""
    port = free_port()
    crowd = _SPAWN.Process(target=flower_clients, args=(port, clients))
    crowd.start()
    try:
        with ProcessPoolExecutor(1, _SPAWN) as pool:
            return pool.submit(flower_server, port, clients, size, rounds).result()
    finally:
        crowd.kill()


def our_clients(url, clients, rounds, compression):
    def participate(index):
        with gradwire.Client(url) as client:
            loop = client.session("bench").rounds(str(index), until_version=rounds, compression=compression)
            for round in loop:
                assert round.submit({"w": round.parameters["w"] + STEP}, weight=10)

    in_threads(clients, participate)


def our_rounds(clients, size, rounds, compression=None):
    """Memory adds up the peaks of the server, of Redis, and of the fork that rewrites Redis's file."""
    with tempfile.TemporaryDirectory() as folder, Server(folder) as server, server.client() as client:
        session = client.create(
            "bench",
            parameters={"w": np.zeros(size, np.float32)},
            optimizer={"name": "fedyogi", "preset": "flower"},
            federation={"quorum": clients},
        )
        crowd = _SPAWN.Process(
            target=our_clients, args=(server.url, clients, warm(rounds) + rounds, compression)
        )
        crowd.start()
        redis, fork_bytes = server.redis_process(), 0
        while crowd.is_alive():
            crowd.join(0.25)
            for fork in redis.children():
                with suppress(psutil.Error):
                    fork_bytes = max(fork_bytes, fork.memory_full_info().uss)
        ends = [record["time"] for record in session.history()]
        assert len(ends) == 1 + warm(rounds) + rounds
        memory_mb = peak_mb(server.process.pid) + peak_mb(redis.pid) + fork_bytes / 2**20
        return summary(1e3 * np.diff(ends)[-rounds:]), memory_mb


def compare_rounds(label, compression):
    ours, ours_mb = our_rounds(*SIZES[label], compression)
    theirs, theirs_mb = flower_rounds(*SIZES[label])
    report(
        f"federated round {compression or ''}".strip(),
        label,
        ours,
        theirs,
        "Flower gRPC",
        TARGETS.get(label, 2.0),
    )
    target = (
        " (target 3.00x: " + ("met)" if theirs_mb >= 3 * ours_mb else "MISSED)") if label == "100x1M" else ""
    )
    print(f"  peak memory {ours_mb:.0f} MB | Flower {theirs_mb:.0f} MB | {theirs_mb / ours_mb:.2f}x{target}")


def compare_aggregators(clients, size):
    from flwr.server.strategy import aggregate

    backend, rng = backends.select("numba"), np.random.default_rng(0)
    arrays = [rng.standard_normal(size, np.float32) for _ in range(clients)]
    results, out, attackers = [([array], 1) for array in arrays], np.empty(size, np.float32), clients // 5

    def ours(aggregator):
        method = aggregator.method()
        chosen = [arrays[i] for i in method.select(backend, [arrays], clients) or range(clients)]
        values = method.combine(backend, chosen, [1.0] * len(chosen))
        pieces.fill(backend, out, values, arrays=len(chosen))
        return out

    for aggregator, theirs in (
        (Aggregator(name="median"), lambda: aggregate.aggregate_median(results)),
        (Aggregator(name="trimmed_mean", trim=0.2), lambda: aggregate.aggregate_trimmed_avg(results, 0.2)),
        (
            Aggregator(name="krum", attackers=attackers, keep=1),
            lambda: aggregate.aggregate_krum(results, attackers, 0),
        ),
    ):
        np.testing.assert_allclose(ours(aggregator), theirs()[0], atol=1e-6)
        timings = [timed(call, 2.0, 3, 0.0) for call in (lambda a=aggregator: ours(a), theirs)]
        report(f"aggregate: {aggregator.name}", f"{clients}x{size / 1e6:g}M", *timings, "Flower", 2.0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*SIZES, "robust"], default=[*SIZES, "robust"])
    parser.add_argument("--compression", choices=["float16", "bfloat16", "int8"], help="of our uploads")
    given = parser.parse_args()
    for label in given.only:
        if label == "robust":
            compare_aggregators(50, 1_000_000)
        else:
            compare_rounds(label, given.compression)


if __name__ == "__main__":
    main()
