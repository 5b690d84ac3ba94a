"""Runs faults under load and checks the history. The long version: `python -m tests.faults.run`."""

import argparse
import asyncio
import itertools
import random
import sys
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

from gradwire_workers.redis import keys
from gradwire_workers.store.blobs import ledger
from gradwire_workers.store.blobs.stores import open_store
from tests.faults import faults
from tests.faults.checker import OK, REFUSED, UNKNOWN
from tests.faults.rig import Rig
from tests.faults.workload import INLINE, ONE_CHUNK, TWO_CHUNKS, Workload
from tests.support import stores, topologies
from tests.support.processes import eventually

# What a killed process leaves in Redis expires in five minutes, which is a long time to wait.
_SHORT_LIVES = "store.blobs.redis.STAGED_TTL_S=40 store.index.ABANDONED_S=40"
# The sweeper then meets the blobs of every writer that is frozen, or merely slow.
EAGER_SWEEPS = "store.blobs.stores.SWEEP_S=1 store.blobs.stores.ORPHAN_S=2"


def strike(rig, chosen, seed=0, load=None, writes=0, report=lambda fault, load: None):
    """Runs the faults in turn, with `writes` spread between them. Returns the stopped workload."""
    rng = random.Random(seed)
    load = load or Workload([api.port for api in rig.apis], seed)
    with load:
        load.progress()
        for done, fault in enumerate(chosen, 1):
            fault(rig, load, rng)
            load.progress()
            while load.acknowledged.total() < writes * done / len(chosen):
                load.progress()
            report(fault, load)
    return load


def delete_all(rig, load):
    for name in load.sessions:
        assert load.persist(random.Random(0), "DELETE", f"/v1/sessions/{name}")[0] == 204


def leftovers(rig):
    """The keys in Redis but for the fleet's own, the blobs, and the workers that still hold any bytes."""
    held = [name for name, worker in rig.live_workers().items() if worker["resident_bytes"]]
    own = (keys.FLEET + keys.WORKERS, keys.STORE)
    found = [key for key in rig.redis.all_keys() if key not in own and keys.DEAD not in key]
    return found + stored_blobs(rig) + held


def stored_blobs(rig):
    async def listing():
        return await store.listing()

    store = open_store(rig.blobs)
    return list(filter(ledger.is_id, asyncio.run(listing()))) if store else []


def _long_run(deployment, store, fault_count, writes, seed):
    kinds = [*faults.PROCESSES, *faults.CRASHES, *faults.NETWORK, *faults.REDIS]
    kinds += faults.BY_DEPLOYMENT[deployment] + (faults.BLOBS if store != "redis" else [])
    chosen = (kinds * fault_count)[:fault_count]
    random.Random(seed).shuffle(chosen)

    def report(fault, load):
        print(f"{deployment}: {fault.__name__}, {load.acknowledged.total()} writes", file=sys.stderr)

    constants = f"{_SHORT_LIVES} {EAGER_SWEEPS}"
    with (
        tempfile.TemporaryDirectory() as folder,
        getattr(topologies, deployment)(Path(folder) / "redis") as redis,
        stores.running(store, folder) as blobs,
        Rig(folder, redis, apis=1, servers=1, blobs=blobs, env={"FAULTS_CONSTANTS": constants}) as rig,
    ):
        lanes = [*[(INLINE, 35)] * 4, (ONE_CHUNK, 10), (TWO_CHUNKS, 1)]
        load = Workload([api.port for api in rig.apis], seed, lanes, writers=18)
        strike(rig, chosen, seed, load, writes, report)
        problems = load.violations()
        problems += [("logged", "", line) for line in rig.output().splitlines() if '"level": "error"' in line]
        delete_all(rig, load)
        try:
            eventually(lambda: not leftovers(rig), 120)
        except AssertionError:
            problems += [("left over", "", item) for item in leftovers(rig)]
    outcomes = Counter(call.outcome for call in load.calls if call.write is not None)
    reads = sum(call.write is None and call.outcome == OK for call in load.calls)
    row = [
        f"{deployment}, {store}",
        len(chosen),
        outcomes[OK],
        outcomes[REFUSED],
        outcomes[UNKNOWN],
        reads,
        len(problems),
    ]
    print("|", " | ".join(map(str, row)), "|", *problems[:20], flush=True)
    return problems


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=210)
    parser.add_argument("--writes", type=int, default=102_000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--on", nargs="+", choices=faults.BY_DEPLOYMENT, default=[*faults.BY_DEPLOYMENT])
    parser.add_argument(
        "--blobs", nargs="+", choices=stores.STORES, default=stores.STORES, help="One for each of --on."
    )
    given = parser.parse_args()
    started = time.monotonic()
    share = (-(-given.faults // len(given.on)), given.writes / len(given.on), given.seed)
    print(
        "| Redis, blobs | Faults | Writes acknowledged | Refused | Unanswered | Reads | Violations |",
        flush=True,
    )
    with ProcessPoolExecutor(len(given.on)) as pool:
        runs = [pool.submit(_long_run, *pair, *share) for pair in zip(given.on, itertools.cycle(given.blobs))]
        for run in as_completed(runs):
            if run.exception():
                traceback.print_exception(run.exception())
    print(f"{time.monotonic() - started:.0f} s")
    sys.exit(any(run.exception() or run.result() for run in runs))


if __name__ == "__main__":
    main()
