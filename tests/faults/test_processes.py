"""Faults in the fleet's own processes, in the network and in a standalone Redis, under load."""

import pytest

from tests.faults import faults
from tests.faults.rig import Rig
from tests.faults.run import delete_all, strike
from tests.support.topologies import Standalone

ALL = [*faults.PROCESSES, *faults.CRASHES, *faults.NETWORK, *faults.REDIS, faults.kill_redis]


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    with Standalone(folder / "redis") as redis, Rig(folder, redis) as running:
        yield running
        assert '"level": "error"' not in running.output()


@pytest.mark.parametrize("fault", ALL, ids=lambda fault: fault.__name__)
def test_promises_hold(rig, fault):
    load = strike(rig, [fault], seed=ALL.index(fault))
    assert load.violations() == []
    delete_all(rig, load)


def test_checker_fails_with_deduplication_off(tmp_path):
    broken = {"FAULTS_NO_DEDUPLICATION": "1"}
    with Standalone(tmp_path) as redis, Rig(tmp_path, redis, apis=0, servers=1, workers=0, env=broken) as rig:
        found = strike(rig, [faults.lose_reply]).violations()
    assert {kind for kind, _, _ in found} == {"doubled"}
