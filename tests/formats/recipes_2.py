"""How the format 2 fixtures were made: `python -m tests.formats.recipes_2`. Never run it over them again."""

import json
import tarfile
import tempfile
from pathlib import Path

import numpy as np

from tests.formats import dumps
from tests.support.processes import Redis, Server
from tests.support.secure import OverHttp, Sites

HERE = Path(__file__).parent
SIZE = 300_000  # Large enough for the blob store.
DECADES_S = 1e9


def trained(client):
    """Version v holds −v, and a rewind to 1 makes version 4."""
    ones = {"w": np.ones(SIZE, np.float32)}
    optimizer = {"name": "sgd", "lr": 1}
    session = client.create("trained", parameters={"w": 0 * ones["w"]}, optimizer=optimizer, keep={"last": 3})
    for _ in range(3):
        session.step(ones)
    session.keep("best", version=2, extra={"epoch": 7}, tensors={"rng": np.arange(3)})
    session.rewind(1)


def study(client):
    """One round is done, and site a is in the second, which still has the first config."""
    session = client.create(
        "study", parameters={"w": 0}, federation={"quorum": 2, "config": 1, "max_update_norm": 4}
    )
    token = session.create_token("b", weight=3)["token"]
    session.submit(deltas={"w": 9}, client="a", base_version=0, tag="first", metrics={"loss": 2})
    session.submit(deltas={"w": 0}, client="b", base_version=0)
    session.evaluate({"accuracy": 0.5}, version=1, client="a")
    session.submit(deltas={"w": 4}, client="a", base_version=1)
    session.configure(federation={"config": 2})
    session.backup(HERE / "backup-2.safetensors")
    return token


def sampled(client):
    """One round at a rate of a half has been paid for."""
    privacy = {"clip_norm": 1, "noise_multiplier": 1, "max_epsilon": 9, "adaptive_clip": True}
    federation = {
        "cohort": list("abcdefgh"),
        "sample": {"rate": 0.5},
        "deadline_s": DECADES_S,
        "privacy": privacy,
    }
    session = client.create("sampled", parameters={"w": 0}, federation=federation)
    session.abandon_round()
    session.save(HERE / "checkpoint-2.safetensors")
    return session.status()["round"]["cohort"]


def secure(client, http):
    """Site d has dropped out, and the unmasking lacks only the message that this returns."""
    client.create("secure", parameters={"w": 0}, federation={"quorum": 4, "secure": {"phase_s": DECADES_S}})
    sites = Sites(OverHttp(http, "secure"), {site: ({"w": i}, i) for i, site in enumerate("abcd", 1)})
    sites.run("keys", "shares")
    sites.send("leave", "d", {})
    sites.run("update")
    sites.run("unmask", without=["c"])
    return sites.address | sites.message("unmask", "c")[0] | {"client": "c"}


def main():
    with tempfile.TemporaryDirectory() as temporary, Redis(Path(temporary, "redis")) as redis:
        blobs = Path(temporary, "blobs")
        with (
            Server(temporary, "--redis-url", redis.url, "--blobs", blobs) as server,
            server.client() as client,
            server.http() as http,
        ):
            trained(client)
            facts = {"token": study(client), "drawn": sampled(client), "unmask": secure(client, http)}
            server.kill()
        dumps.write(redis.client(), HERE / "redis-2.json")
        with tarfile.open(HERE / "blobs-2.tar.gz", "w:gz") as archive:
            archive.add(blobs, "blobs")
        (HERE / "facts-2.json").write_text(json.dumps(facts, indent=1) + "\n")


if __name__ == "__main__":
    main()
