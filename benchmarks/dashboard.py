"""The dashboard with 1,000 clients and 30,000 history records: `python -m benchmarks.dashboard`.

It needs Chromium. The times are those of the whole page, with the server on the same machine.
"""

import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np
from playwright.sync_api import sync_playwright

from benchmarks.timing import report
from gradwire import codec
from gradwire_workers.redis import keys
from tests.support.browsers import QUIET
from tests.support.processes import Server

_CLIENTS = [f"site-{number}" for number in range(1000)]
_RECORDS = 30_000
_WATCH_S = 8
_SIZE = "1,000 clients"
# The longest time for which the page could not answer the user.
_NOTE_LONGEST_TASK = """
window.longestMs = 0;
new PerformanceObserver((tasks) => {
  for (const { duration } of tasks.getEntries()) longestMs = Math.max(longestMs, duration);
}).observe({ type: "longtask" });
"""


def contribute(session, client, version):
    session.submit(
        deltas={"w": [1.0]}, client=client, base_version=version, metrics={"loss": 1 / (1 + version)}
    )


def long_history(server, client):
    """An async session. Its old records go straight into Redis: a real run would need two million steps."""
    empty = client.create("empty", parameters={"w": [0.0]}, federation={"mode": "async"})
    fields, tensors = codec.decode(empty.checkpoint())
    session = client.restore("long", codec.pack(fields | {"version": _RECORDS}, tensors))
    rng = np.random.default_rng(0)
    records = {}
    for version in range(1, _RECORDS):
        record = {
            "version": version,
            "time": time.time(),
            "participants": [_CLIENTS[version % len(_CLIENTS)]],
            "staleness": [int(rng.integers(50))],
            "metrics": {"loss": rng.uniform(1, 2) / version, "accuracy": rng.uniform()},
        }
        records[msgspec.msgpack.encode(record)] = version
    server.redis().zadd(keys.session("long") + keys.HISTORY, records)
    return session


def large_rounds(client):
    """Two rounds of all the clients, with their metrics, and a third that half of them are in."""
    session = client.create("wide", parameters={"w": [0.0]}, federation={"cohort": _CLIENTS})
    with ThreadPoolExecutor(8) as pool:
        for version, clients in enumerate([_CLIENTS, _CLIENTS, _CLIENTS[:500]]):
            list(pool.map(lambda name, version=version: contribute(session, name, version), clients))
    return session


def measure(browser, url, session, work, write):
    page = browser.new_page()
    page.add_init_script(_NOTE_LONGEST_TASK)
    start = time.perf_counter()
    page.goto(f"{url}/#session={session.name}")
    page.get_by_text(f"of {len(_CLIENTS):,} clients").wait_for()
    page.locator("canvas").first.wait_for()
    report(f"{work}: first view", _SIZE, 1e3 * (time.perf_counter() - start))

    devtools = page.context.new_cdp_session(page)
    devtools.send("Performance.enable", {"timeDomain": "threadTicks"})

    def busy_s():
        metrics = devtools.send("Performance.getMetrics")["metrics"]
        return next(metric["value"] for metric in metrics if metric["name"] == "TaskDuration")

    page.wait_for_timeout(1000)
    page.evaluate("longestMs = 0")
    before = busy_s()
    for second in range(_WATCH_S):
        write(second)
        page.wait_for_timeout(1000)
    report(f"{work}: CPU a second", _SIZE, 1e3 * (busy_s() - before) / _WATCH_S)
    longest_ms = page.evaluate("longestMs")
    print(
        f"    longest freeze while it is written to: {f'{longest_ms:.0f}' if longest_ms else 'under 50'} ms"
    )
    page.close()


def main():
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(folder, "--device", "numpy", "--durability", "memory") as server,
        server.client() as client,
        sync_playwright() as driver,
    ):
        long = long_history(server, client)
        wide = large_rounds(client)
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        measure(
            browser, server.url, long, "30,000 records", lambda i: contribute(long, _CLIENTS[i], _RECORDS)
        )
        assert len(long.history()) >= _RECORDS - _WATCH_S
        measure(browser, server.url, wide, "large rounds", lambda i: contribute(wide, _CLIENTS[500 + i], 2))


if __name__ == "__main__":
    main()
