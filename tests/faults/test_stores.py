"""The faults under load again, with the blobs outside Redis and a sweeper that is in a hurry."""

import pytest

from tests.faults import faults
from tests.faults.rig import Rig
from tests.faults.run import EAGER_SWEEPS, delete_all, stored_blobs, strike
from tests.faults.workload import INLINE, TWO_CHUNKS, Workload
from tests.support import stores
from tests.support.processes import eventually
from tests.support.topologies import Standalone

ALL = [
    *faults.BLOBS,
    *faults.CRASHES,
    faults.freeze_before_commit,
    *faults.NETWORK,
    faults.fill_redis,
    faults.kill_redis,
]


@pytest.mark.parametrize("blobs", stores.OUTSIDE, indirect=True)
def test_promises_hold_and_no_blob_is_left(tmp_path, blobs):
    with (
        Standalone(tmp_path / "redis") as redis,
        Rig(tmp_path, redis, blobs=blobs, env={"FAULTS_CONSTANTS": EAGER_SWEEPS}) as rig,
    ):
        load = Workload([api.port for api in rig.apis], 0, [(INLINE, 1), (TWO_CHUNKS, 3)])
        assert strike(rig, ALL, load=load).violations() == []
        assert stored_blobs(rig)
        delete_all(rig, load)
        eventually(lambda: not stored_blobs(rig), what="the sweep of all orphans")
        assert '"level": "error"' not in rig.output()
