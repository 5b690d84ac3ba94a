"""Failover behind Sentinel and slot migration in a Cluster, under load, with TLS and passwords."""

from tests.faults import faults
from tests.faults.rig import Rig
from tests.faults.run import delete_all, strike
from tests.support.topologies import PASSWORD, Cluster, Sentinel


def survive(folder, redis, chosen):
    with Rig(folder, redis, apis=0, servers=1, workers=1) as rig:
        load = strike(rig, chosen)
        assert load.violations() == []
        delete_all(rig, load)
        assert '"level": "error"' not in rig.output()
        assert PASSWORD[:4] not in rig.output() and "w0rd" not in rig.output()
        return rig.output()


def test_sentinel_fails_over_from_a_live_master_and_back_from_a_dead_one(tmp_path):
    with Sentinel(tmp_path / "redis", secure=True) as redis:
        redis.ask(redis.nodes[0], "CONFIG", "SET", "replica-priority", 1)
        assert "confirmed by 2 replica" in survive(
            tmp_path, redis, [faults.depose_master, faults.kill_master]
        )
        assert redis.masters() == redis.nodes[:1]


def test_cluster_migrates_slots_and_restarts_a_shard(tmp_path):
    with Cluster(tmp_path / "redis", secure=True) as redis:
        survive(tmp_path, redis, faults.BY_DEPLOYMENT["Cluster"])


def test_cluster_promotes_a_replica(tmp_path):
    with Cluster(tmp_path / "redis", replicas=1) as redis:
        assert "confirmed by 1 replica" in survive(tmp_path, redis, [faults.promote_replica])
