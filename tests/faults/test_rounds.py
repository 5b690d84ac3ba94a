"""Open rounds under faults: no acknowledged contribution is lost or doubled, and no round is left open."""

import random
import time

import numpy as np
import pytest

import gradwire
from gradwire import codec
from gradwire.compression import compress
from tests.faults import faults
from tests.faults.checker import View
from tests.faults.rig import Rig
from tests.faults.run import delete_all, strike
from tests.faults.workload import LEDGER, Workload
from tests.support.processes import Server
from tests.support.topologies import Standalone

QUORUM = 4


class Contributions(Workload):
    """The rate undoes the mean, so each contribution adds 1 to the ledger once its round has closed."""

    SETTINGS = {
        "optimizer": {"lr": QUORUM},
        "federation": {"mode": "buffered", "quorum": QUORUM, "staleness_exponent": 0},
    }

    def request(self, lane, name, number, rng):
        ledger = np.zeros(LEDGER, np.float32)
        ballast = np.ones(lane.ballast, np.float32)
        ledger[number] = 1
        bad = rng.random() < 0.02
        ballast[-1] = np.nan if bad else 1
        return f"/v1/sessions/{name}/updates", self._body(str(number), ledger, ballast), bad

    def final(self, name):
        """Fills the open round with zeros, which brings out whatever it holds."""
        rng = random.Random(0)
        path = f"/v1/sessions/{name}"
        tensors = self._tensors(self.persist(rng, "GET", f"{path}/parameters")[1])[1]
        zeros = self._body("zero", 0 * tensors["ledger"], 0 * tensors["ballast"])
        for i in range(QUORUM):
            assert self.persist(rng, "POST", f"{path}/updates", zeros, {"Idempotency-Key": str(i)})[0] == 200
        tensors = self._tensors(self.persist(rng, "GET", f"{path}/parameters")[1])[1]
        return View.of(int(tensors["ledger"].sum()), tensors)

    def _record(self, call, status, reply, expected):
        super()._record(call, status, reply, expected)
        if call.view:
            fields, tensors = self._tensors(reply)
            call.view = View.of(QUORUM * fields["version"], tensors)

    def _body(self, client, ledger, ballast):
        deltas = {"@deltas/ledger": ledger, "@deltas/ballast": ballast}
        return codec.pack({"client": client, "base_version": 0}, deltas).tobytes()

    def _tensors(self, reply):
        return codec.decode(np.frombuffer(reply, np.uint8))


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rounds")
    with Standalone(folder / "redis") as redis, Rig(folder, redis) as running:
        yield running
        assert '"level": "error"' not in running.output()


def test_promises_hold_for_contributions(rig):
    chosen = [faults.kill_worker, faults.lose_reply, faults.cut_upload, *faults.CRASHES, faults.kill_redis]
    load = strike(rig, chosen, load=Contributions([api.port for api in rig.apis]))
    assert load.violations() == []
    delete_all(rig, load)


def test_a_round_closes_though_all_died_between_its_last_contribution_and_its_close(tmp_path):
    with Standalone(tmp_path) as redis, Rig(tmp_path, redis, apis=0, servers=1, workers=0) as rig:
        with rig.apis[0].client(retry_s=0) as client:
            session = client.create("s", parameters={"w": 0}, federation={"quorum": 1})
            rig.arm("after_commit", "kill")
            with pytest.raises(gradwire.Unavailable):
                session.submit(deltas={"w": 5}, client="a", base_version=0)
        assert rig.head("s", "version") == "0"
        rig.revive(rig.fired("after_commit"))
        # A long poll asks no worker, so only the fleet's own alarm can end this one.
        with rig.apis[0].client() as client:
            assert client.session("s").parameters(after=0, timeout_s=60)["w"] == 5


SESSIONS = {
    "mean": {"federation": {"quorum": 5}, "optimizer": {"name": "fedadam"}},
    "int8": {"federation": {"quorum": 5}},
    "clipped": {"federation": {"quorum": 5, "privacy": {"clip_norm": 1, "noise_multiplier": 0}}},
    "median": {"federation": {"quorum": 5, "aggregator": "median"}},
    "krum": {"federation": {"quorum": 5, "aggregator": {"name": "krum", "keep": 2}}},
    "muon": {"federation": {"quorum": 5}, "optimizer": {"name": "muon"}},
    "buffered": {"federation": {"quorum": 5, "mode": "buffered"}},
    "async": {"federation": {"mode": "async"}},
    "elastic": {"federation": {"mode": "elastic"}},
    "elastic muon": {"federation": {"mode": "elastic"}, "optimizer": {"name": "muon"}},
    "revision": {"optimizer": {"name": "adaptive_revision"}, "max_staleness": 3},
}


def model(seed):
    rng = np.random.default_rng(seed)
    w = rng.normal(size=(30, 20)).astype(np.float32)
    var = rng.uniform(size=3).astype(np.float16)
    return {"w": w, "running_var": var, "n": np.int64(seed % 3)}


def contribute(session, kind, number):
    if kind == "revision":
        rows = np.arange(number, 30, 2)
        gradients = {"w": model(number)["w"][rows]}
        base = max(0, number - 3)
        return session.step(gradients, rows={"w": rows}, base_version=base, key=str(number))
    tensors = {"parameters": model(number)}
    if kind in ("int8", "buffered"):
        small = compress({"w": tensors["parameters"].pop("w")}, "int8")
        tensors = {"deltas": small.deltas, "scales": small.scales, "buffers": tensors["parameters"]}
    base = 0 if kind in ("buffered", "async") else number // 5
    return session.submit(
        **tensors, client=str(number % 5), base_version=base, weight=3.0**number, key=str(number)
    )


def test_an_interrupted_run_ends_with_the_bits_of_an_unbroken_one(tmp_path):
    with Server(tmp_path) as server, server.client() as client:
        pairs = {
            kind: [client.create(f"{kind} {i}", parameters=model(99), **settings) for i in range(2)]
            for kind, settings in SESSIONS.items()
        }
        replies = {kind: [contribute(pairs[kind][0], kind, n) for n in range(10)] for kind in pairs}
        expected = {kind: codec.decode(pairs[kind][0].checkpoint()) for kind in pairs}
        # A stop leaves a snapshot of the open round, and a kill only its log.
        for numbers, interrupt in ((range(2), server.stop), (range(2, 7), server.kill), (range(6, 10), None)):
            for kind, (_, broken) in pairs.items():
                for number in numbers:
                    np.testing.assert_equal(
                        dict(contribute(broken, kind, number)), dict(replies[kind][number])
                    )
            if interrupt:
                interrupt()
                server.start()
        for kind, (_, broken) in pairs.items():
            np.testing.assert_equal(codec.decode(broken.checkpoint()), expected[kind], kind)


def test_a_deadline_and_a_noised_result_outlive_the_server(tmp_path):
    with Server(tmp_path) as server, server.client() as client:
        noisy = {"quorum": 1, "privacy": {"clip_norm": 1, "noise_multiplier": 1}}
        private = client.create("private", parameters={"w": 0}, federation=noisy)
        private.submit(deltas={"w": 1}, client="a", base_version=0)
        released = private.parameters()
        timed = client.create(
            "timed", parameters={"w": 0}, federation={"quorum": 9, "min_clients": 1, "deadline_s": 4}
        )
        timed.submit(deltas={"w": 3}, client="a", base_version=0)
        server.kill()
        killed = time.time()
        server.start()
        assert timed.parameters(after=0, timeout_s=60)["w"] == 3
        assert timed.history()[-1]["time"] > killed
        assert private.parameters() == released
