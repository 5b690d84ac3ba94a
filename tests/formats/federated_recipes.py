"""What `federated-1.json` was made from, with the packages of release 0.1.0 (commit b21af86) on the path."""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.formats import dumps
from tests.support.processes import Redis, Server

MODEL = {"w": [0.0], "bn.running_var": [1.0], "n": np.int64(0)}
PRIVACY = {"clip_norm": 5, "noise_multiplier": 1e-5}
SETTINGS = {
    "elastic": {"federation": {"mode": "elastic", "alpha": 0.25}},
    "async": {"federation": {"mode": "async"}, "buffers": ["table"]},
    "private": {"federation": {"quorum": 2, "privacy": PRIVACY}},
    "krum": {"federation": {"quorum": 5, "aggregator": "krum", "deadline_s": 1e9}},
    "mean": {"federation": {"quorum": 3}},
}


def send(session, client, value, version=0, **fields):
    model = {"w": [float(value)], "bn.running_var": [2.0 * value], "n": np.int64(value)}
    return session.submit(parameters=model, client=client, base_version=version, **fields)


def write(folder):
    with tempfile.TemporaryDirectory() as scratch, Redis(Path(scratch) / "redis") as redis:
        flags = (scratch, "--redis-url", redis.url)
        with Server(*flags) as server, server.client() as client:
            for name, settings in SETTINGS.items():
                client.create(name, parameters=MODEL, if_exists="replace", key="made", **settings)
            send(client.session("elastic"), "a", 8, key="first")
            for site, value in (("a", 1), ("b", 3)):
                send(client.session("private"), site, value)
                send(client.session("krum"), site, value)
                send(client.session("mean"), site, value, weight=value)
            client.session("async").configure(optimizer={"lr": 0.5})
            token = client.session("krum").create_token("e")["token"]
        # That stop wrote snapshots, and the kill below leaves a log after them.
        with Server(*flags) as server, server.client() as client:
            send(client.session("elastic"), "b", 6, key="second")
            send(client.session("private"), "a", 100, version=1)
            send(client.session("krum"), "c", 4)
            server.kill()
        dumps.write(redis.client(), folder / "federated-1.json")
        (folder / "federated-1-token.json").write_text(json.dumps({"token": token}) + "\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
