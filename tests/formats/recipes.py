"""What the stored files were made from. `python -m tests.formats.recipes FOLDER` makes such files.

The files beside this one stand for what users have stored, so they are never made again.
"""

import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
from ml_dtypes import bfloat16

from tests.formats import dumps
from tests.support.processes import Redis, Server

# The log holds each rule's scalars by position, so each rule is part of the format.
RULES = [
    "adabelief",
    "adadelta",
    "adafactor",
    "adagrad",
    "adam",
    "adamax",
    "adamaxw",
    "adamw",
    "adaptive_revision",
    "aggmo",
    "amsgrad",
    "asgd",
    "fedadagrad",
    "fedadam",
    "fedavg",
    "fedavgm",
    "fedyogi",
    "ftrl",
    "lamb",
    "lars",
    "lion",
    "muon",
    "nadam",
    "nadamw",
    "qhadam",
    "qhm",
    "radam",
    "rmsprop",
    "rprop",
    "sgd",
    "sparseadam",
    "yogi",
]
MATRIX = np.array([[1, -2, 3], [0.5, 4, -1]])
WIDE = 10_000  # too many to be stored inline


def create(client, name):
    return client.create(
        name,
        optimizer={"name": "sgd", "lr": 1},
        groups=[{"match": [rule], "optimizer": {"name": rule}} for rule in RULES],
        schedule={"name": "exponential", "rate": 0.5, "every": 1},
        parameters={
            **dict.fromkeys(RULES, MATRIX),
            "half": np.ones(2, bfloat16),
            "wide": np.zeros(WIDE, np.float32),
            "count": np.array(7),
        },
    )


def step(session, k):
    """Muon's steps are logged as results, so it takes only some; the others must be replayed."""
    gradients = {rule: MATRIX[::-1] * (k + 1) for rule in RULES if rule != "muon" or k == 2}
    gradients |= {"half": np.full(2, 2.0**-10), "wide": np.ones(WIDE, np.float32)}
    return session.step(gradients, metrics={"loss": k}, key=f"step-{k}")


def write(folder):
    with tempfile.TemporaryDirectory() as scratch, Redis(Path(scratch) / "redis") as redis:
        with Server(scratch, "--redis-url", redis.url) as server, server.client() as client:
            for k in range(2):
                step(client.session("rules") if k else create(client, "rules"), k)
        # That stop wrote a snapshot, and the kill below leaves a log after it.
        with Server(scratch, "--redis-url", redis.url) as server, server.client() as client:
            for k in range(2, 4):
                step(client.session("rules"), k)
            client.session("rules").save(folder / "checkpoint-1.safetensors")
            for aggregator in ("mean", "median"):
                federation = {"quorum": 3, "aggregator": {"name": aggregator}}
                shared = client.create(aggregator, parameters={"w": [0]}, federation=federation)
                for member, value in (("a", 1), ("b", 2)):
                    shared.submit(parameters={"w": [value]}, client=member, base_version=0)
            server.kill()
        dumps.write(redis.client(), folder / "redis-1.json")


def step_large(session):
    return session.step({"w": np.ones(300_000, np.float32)})


def write_folder(folder):
    """`folder-1.tar.gz`, with the packages of release 0.1.0 on the path. It ends with `kill -9`."""
    with tempfile.TemporaryDirectory() as scratch:
        with Server(scratch) as server, server.client() as client:
            model = {"w": np.zeros(300_000, np.float32)}
            step_large(client.create("large", optimizer={"name": "sgd", "lr": 1}, parameters=model))
        with Server(scratch) as server, server.client() as client:
            for _ in range(4):
                step_large(client.session("large"))
            server.redis_process().kill()
            server.kill()
        with tarfile.open(folder / "folder-1.tar.gz", "w:gz") as archive:
            archive.add(server.data / "redis" / "appendonlydir", "redis/appendonlydir")


NOISE = {"scale": 4, "decay": 2, "seed": 7}


def write_noise(folder):
    """`noise-1.json`, with the packages of release 0.1.0 on the path. Its two steps are still in the log."""
    with tempfile.TemporaryDirectory() as scratch, Redis(Path(scratch) / "redis") as redis:
        with Server(scratch, "--redis-url", redis.url) as server, server.client() as client:
            zeros = {"w": np.zeros(5)}
            session = client.create(
                "noisy", optimizer={"name": "sgd", "lr": 1}, noise=NOISE, parameters=zeros
            )
            for _ in range(2):
                session.step(zeros)
            server.kill()
        dumps.write(redis.client(), folder / "noise-1.json")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
