"""Secure rounds beside Flower's SecAgg+. It needs Flower, and Linux for the memory figures.

On both sides the sites are threads of one process, and do no training. Flower's are called directly, with no
network and nothing kept; ours use HTTP, and each message is synced to disk.
"""

import argparse
import copy
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np

import gradwire
from benchmarks.federated import in_threads, peak_mb, quiet_flower
from benchmarks.timing import report, summary
from tests.support.processes import Server

# Sites, parameters, and timed rounds.
SIZES = {
    "10x10k": (10, 10_000, 20),
    "10x1M": (10, 10**6, 5),
    "50x1M": (50, 10**6, 1),
    "10x11M": (10, 11 * 10**6, 2),
}
WEIGHT = 100
_SPAWN = multiprocessing.get_context("spawn")


def change_of(size):
    return np.random.default_rng(0).normal(0, 0.01, size).astype(np.float32)


def flower_rounds(sites, size, rounds):
    """A round's `Timing` after the first, and the first one's largest error."""
    flwr = quiet_flower()
    from flwr.client.mod import secaggplus_mod
    from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
    from flwr.supercore.task_identity import TaskIdentity

    TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1
    change = change_of(size)
    ends = []
    errors = []

    class Site(flwr.client.NumPyClient):
        def fit(self, parameters, config):
            return [parameters[0] + change], WEIGHT, {}

    def context_of(node):
        return flwr.app.Context(1, node, {}, flwr.app.RecordDict(), {})

    app = flwr.client.ClientApp(lambda context: Site().to_client(), [secaggplus_mod])
    contexts = {node: context_of(node) for node in range(2, 2 + sites)}

    def deliver(message):
        return app(copy.deepcopy(message), contexts[message.metadata.dst_node_id])

    def deliver_all(messages, timeout=None):
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(deliver, messages))

    def note(number, parameters, _):
        ends.append(time.perf_counter())
        errors.append(float(abs(parameters[0] - number * change).max()))

    strategy = flwr.server.strategy.FedAvg(
        initial_parameters=flwr.common.ndarrays_to_parameters([np.zeros(size, np.float32)]),
        fraction_evaluate=0,
        min_fit_clients=sites,
        min_available_clients=sites,
        evaluate_fn=note,
    )
    grid = SimpleNamespace(
        run=SimpleNamespace(run_id=1), get_node_ids=lambda: list(contexts), send_and_receive=deliver_all
    )
    context = flwr.server.LegacyContext(context_of(1), flwr.server.ServerConfig(1 + rounds), strategy)
    DefaultWorkflow(SecAggPlusWorkflow(sites, sites * 2 // 3 + 1))(grid, context)
    return summary(1e3 * np.diff(ends)[1:]), errors[1]


def our_sites(url, sites, size, rounds):
    change = change_of(size)

    def participate(index):
        with gradwire.Client(url) as client:
            for round in client.session("bench").rounds(index, until_version=rounds, secure=True):
                assert round.submit({"w": round.parameters["w"] + change}, weight=WEIGHT)

    in_threads(sites, participate)


def our_rounds(sites, size, rounds):
    """Likewise, but with the last round's error, which has all the earlier ones in it; and the peak MB."""
    warm = 1 + rounds // 2
    with tempfile.TemporaryDirectory() as folder, Server(folder) as server, server.client() as client:
        federation = {"quorum": sites, "secure": True}
        session = client.create("bench", parameters={"w": np.zeros(size, np.float32)}, federation=federation)
        with ProcessPoolExecutor(1, _SPAWN) as pool:
            pool.submit(our_sites, server.url, sites, size, warm + rounds).result()
        ends = [record["time"] for record in session.history()]
        error = float(abs(session.parameters()["w"] - (warm + rounds) * change_of(size).astype(float)).max())
        memory_mb = peak_mb(server.process.pid) + peak_mb(server.redis_process().pid)
        return summary(1e3 * np.diff(ends)[warm:]), error, memory_mb


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*SIZES, "memory"], default=[*SIZES, "memory"])
    for label in parser.parse_args().only:
        if label == "memory":
            few, many = (our_rounds(sites, 10**6, 1)[2] for sites in (10, 100))
            print(f"peak MB: {few:.0f} with 10 sites, {many:.0f} with 100; {many / few:.2f}x (at most 1.5)")
            continue
        ours, our_error, _ = our_rounds(*SIZES[label])
        with ProcessPoolExecutor(1, _SPAWN) as pool:
            theirs, their_error = pool.submit(flower_rounds, *SIZES[label]).result()
        report("secure round", label, ours, theirs, "Flower SecAgg+", 2.0)
        print(f"  largest error {our_error:.1e} | Flower {their_error:.1e}")


if __name__ == "__main__":
    main()
