"""Faults that strike a rig under load. Each proves that it fired, and leaves the rig whole again."""

import signal

from gradwire_workers.redis import keys
from tests.faults.proxy import Proxy
from tests.support.processes import eventually


def _some_session(load, rng):
    return rng.choice(load.lanes).name


def kill_api(rig, load, rng):
    api = rng.choice(rig.apis)
    unanswered = load.statuses[0]
    api.kill()
    eventually(lambda: load.statuses[0] > unanswered, what="a request to the dead API")
    rig.revive(api)


def kill_worker(rig, load, rng):
    owner = eventually(lambda: rig.owner(_some_session(load, rng)))
    owner.kill()
    rig.revive(owner)


def kill_redis(rig, load, rng):
    node = rng.choice(rig.redis.masters())
    node.kill()
    assert node.process.returncode == -signal.SIGKILL
    node.start()


def crash_at(point):
    def fault(rig, load, rng):
        rig.arm(point, "kill")
        rig.revive(rig.fired(point))

    fault.__name__ = f"crash_{point}"
    return fault


def _freeze(point):
    def fault(rig, load, rng):
        rig.arm(point, "freeze")
        frozen = rig.fired(point)
        witness = next(api for api in rig.apis if api is not frozen)
        mark = f"-{frozen.process.pid}-"
        has_worker = "--no-worker" not in frozen.arguments
        eventually(lambda: mark not in "".join(rig.live_workers(witness)), what="a missed heartbeat")
        if frozen in rig.workers:  # a frozen API holds its callers, who then make no progress
            load.progress()
        frozen.process.send_signal(signal.SIGCONT)
        if has_worker:
            eventually(lambda: mark in "".join(rig.live_workers(witness)), what="the worker's return")

    fault.__name__ = f"freeze_{point}"
    return fault


crash_before_commit = crash_at("before_commit")
crash_after_commit = crash_at("after_commit")
crash_before_install = crash_at("before_install")
crash_after_install = crash_at("after_install")
freeze_before_commit = _freeze("before_commit")
freeze_after_commit = _freeze("after_commit")


# The other points in the life of a blob outside Redis.
BLOBS = [crash_at(point) for point in ("before_upload", "after_upload", "before_release", "after_condemn")]
BLOBS.append(_freeze("after_condemn"))


def lose_redis_reply(rig, load, rng):
    """Redis commits a batch, and the worker sees only a broken connection."""
    rig.arm("after_pipeline", "disconnect")
    rig.fired("after_pipeline")


def _through_proxy(rig, load, rng, mode, fired):
    with Proxy(rng.choice(rig.apis).port, mode) as proxy:
        load.detour = proxy.port
        try:
            eventually(lambda: fired(proxy.broken), 120, mode)
        finally:
            load.detour = None


def lose_reply(rig, load, rng):
    def with_and_without_a_key(broken):
        return len({b"Idempotency-Key" in head for head, status in broken if status.endswith(b"200")}) == 2

    _through_proxy(rig, load, rng, "lose_reply", with_and_without_a_key)


def cut_upload(rig, load, rng):
    largest = f"/ledger-{len(load.lanes) - 1}-".encode()
    _through_proxy(rig, load, rng, "cut_upload", lambda broken: any(largest in head for head, _ in broken))


def _refusals(rig, kind):
    stats = [rig.redis.info(node, "errorstats") for node in rig.redis.masters()]
    return sum(found.get(f"errorstat_{kind}", {"count": 0})["count"] for found in stats)


def flush_scripts(rig, load, rng):
    before = _refusals(rig, "NOSCRIPT")
    for node in rig.redis.masters():
        rig.redis.ask(node, "SCRIPT", "FLUSH")
    eventually(lambda: _refusals(rig, "NOSCRIPT") > before, what="a NOSCRIPT error")


def fill_redis(rig, load, rng):
    before = load.statuses[507]
    for node in rig.redis.masters():
        rig.redis.ask(node, "CONFIG", "SET", "maxmemory", 1)
    eventually(lambda: load.statuses[507] > before + 5, what="507")
    for node in rig.redis.masters():
        rig.redis.ask(node, "CONFIG", "SET", "maxmemory", 0)


def _migrate(rig, key):
    before = _refusals(rig, "ASK")
    rig.redis.migrate(key, lambda: eventually(lambda: _refusals(rig, "ASK") > before, what="an ASK"))
    assert _refusals(rig, "ASK") > before


def migrate_session(rig, load, rng):
    _migrate(rig, keys.session(_some_session(load, rng)))


def migrate_roster(rig, load, rng):
    _migrate(rig, keys.FLEET)


def _fail_over(rig, cause):
    (old,) = rig.redis.masters()
    cause(old)
    eventually(lambda: rig.redis.masters() != [old], what="a failover")
    return old


def kill_master(rig, load, rng):
    """The fleet must go on before the old master is back."""
    old = _fail_over(rig, lambda master: master.kill())
    load.progress()
    old.start()
    rig.redis.settle()


def depose_master(rig, load, rng):
    """Sentinel promotes a replica while the old master still takes writes."""
    _fail_over(rig, lambda master: rig.redis.tell_sentinel("FAILOVER", "main"))
    load.progress()
    rig.redis.settle()


def promote_replica(rig, load, rng):
    """A Cluster's replica takes over without its master's consent."""
    redis = rig.redis
    key = keys.session(_some_session(load, rng))
    old = redis.master_of(key)
    heir = next(node for node in redis.nodes if redis.ask(node, "ROLE")[2] == old.port)
    redis.ask(heir, "CLUSTER", "FAILOVER", "TAKEOVER")
    eventually(lambda: redis.ask(old, "ROLE")[0] == b"slave", what="a takeover")
    redis.settle()


PROCESSES = [kill_api, kill_worker, freeze_before_commit, freeze_after_commit]
CRASHES = [crash_before_commit, crash_after_commit, crash_before_install, crash_after_install]
NETWORK = [lose_reply, lose_redis_reply, cut_upload]
REDIS = [flush_scripts, fill_redis]
BY_DEPLOYMENT = {
    "Standalone": [kill_redis],
    "Sentinel": [kill_master, depose_master],
    "Cluster": [kill_redis, migrate_session, migrate_roster],
}
