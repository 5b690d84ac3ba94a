"""Kept versions under faults: each has the value that its writes gave it, and a rewind applies once."""

import json
import random

import numpy as np
import pytest

from tests.faults import faults
from tests.faults.rig import Rig
from tests.faults.run import EAGER_SWEEPS, delete_all, stored_blobs, strike
from tests.faults.workload import INLINE, TWO_CHUNKS, Workload, view_of
from tests.support.processes import eventually
from tests.support.topologies import Standalone

HURRIED = {"FAULTS_CONSTANTS": f"{EAGER_SWEEPS} engine.tidier.SETTLE_S=0"}


class Keeping(Workload):
    SETTINGS = Workload.SETTINGS | {"keep": {"last": 3, "every": 25}}

    def check_the_past(self):
        rng = random.Random(0)
        seen = {(call.session, call.view.version): call.view for call in self.calls if call.view}
        for name in self.sessions:
            listed = json.loads(self.persist(rng, "GET", f"/v1/sessions/{name}/versions")[1])
            last = listed["version"]
            assert set(listed["versions"]) == {*range(0, last, 25), *range(max(0, last - 3), last + 1)}
            for version in listed["versions"]:
                status, reply = self.persist(rng, "GET", f"/v1/sessions/{name}/parameters?version={version}")
                assert status == 200, reply
                view = view_of(reply)
                assert view.whole and view.version == version
                assert view.applied == seen.get((name, version), view).applied


def test_kept_versions_outlive_crashes(tmp_path, blobs):
    points = [f"{when}_{point}" for point in ("install", "split") for when in ("before", "after")]
    with Standalone(tmp_path / "redis") as redis, Rig(tmp_path, redis, blobs=blobs, env=HURRIED) as rig:
        load = Keeping([api.port for api in rig.apis], 0, [(INLINE, 1), (TWO_CHUNKS, 3)])
        assert strike(rig, [*map(faults.crash_at, points), faults.kill_redis], load=load).violations() == []
        load.check_the_past()
        delete_all(rig, load)
        eventually(lambda: not stored_blobs(rig), what="the sweep of all orphans")
        assert '"level": "error"' not in rig.output()


@pytest.mark.parametrize("point", ["before_commit", "after_commit"])
def test_a_rewind_that_is_cut_short_applies_once(tmp_path, point):
    with (
        Standalone(tmp_path / "redis") as redis,
        Rig(tmp_path, redis, apis=1) as rig,
        rig.apis[0].client() as client,
    ):
        session = client.create(
            "s", optimizer={"name": "sgd", "lr": 1}, parameters={"w": np.zeros(9999)}, keep={"last": 1}
        )
        for _ in range(2):
            session.step({"w": -np.ones(9999)})
        rig.arm(point, "kill")
        assert session.rewind(1) == 3
        rig.fired(point)
        assert (session.parameters().version, set(session.parameters()["w"])) == (3, {1})
