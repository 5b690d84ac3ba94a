"""Which workers are alive. This only saves work: the commit script, not a lease, keeps a session safe."""

import asyncio
import time
from collections import Counter
from typing import Any

import msgspec

from gradwire.errors import Unavailable
from gradwire_workers.engine.engine import Engine
from gradwire_workers.store import keys
from gradwire_workers.store.link import Link
from gradwire_workers.store.script import Script

BEAT_S = 0.25
DEAD_S = 3.0
_SESSION_WEIGHT_BYTES = 1 << 20

# On Redis's clock, and kept out of its file and its replicas: the next beat mends any loss.
_BEAT = Script(
    f"""
    redis.set_repl(redis.REPL_NONE)
    local time = redis.call('TIME')
    local now, live = time[1] * 1000 + math.floor(time[2] / 1000), {{}}
    if ARGV[2] == '' then
      redis.call('HDEL', WORKERS, ARGV[1])
    else
      redis.call('HSET', WORKERS, ARGV[1], string.format('%015d', now) .. ARGV[2])
      redis.call('EXPIRE', WORKERS, 60)
    end
    local all = redis.call('HGETALL', WORKERS)
    for i = 1, #all, 2 do
      local age = now - tonumber(string.sub(all[i + 1], 1, 15))
      if age > {DEAD_S * 1000} then
        redis.call('HDEL', WORKERS, all[i])
      else
        live[#live + 1] = {{all[i], age, string.sub(all[i + 1], 16)}}
      end
    end
    return live""",
    when_full=True,
)


class Roster:
    """This process's view of the workers, its own among them while `engine` is set."""

    def __init__(self, link: Link, process_id: str, engine: Engine | None) -> None:
        self.engine = engine
        self.workers: dict[str, dict[str, Any]] = {}
        self._link, self._id = link, process_id
        self._placed: Counter[str] = Counter()

    async def beat(self) -> None:
        own = msgspec.msgpack.encode(self.engine.describe()) if self.engine else b""
        (live,) = await self._link.read(keys.FLEET, _BEAT(keys.FLEET, self._id, own))
        self.workers = {
            worker.decode(): {
                "id": worker.decode(),
                "heartbeat_age_s": age / 1000,
                **msgspec.msgpack.decode(said),
            }
            for worker, age, said in sorted(live)
        }
        self._placed.clear()

    async def require_workers(self) -> None:
        # After a restart or failover of Redis the roster is empty until the workers' next beats.
        give_up = time.monotonic() + 4 * BEAT_S
        while not self.workers:
            if time.monotonic() > give_up:
                raise Unavailable("no worker is alive; start one with `gradwire worker`")
            await asyncio.sleep(BEAT_S / 5)

    def least_loaded(self) -> str:
        """The worker with the smallest share of its memory taken; on a tie, this process's own."""

        def load(worker: dict[str, Any]) -> tuple[float, bool]:
            sessions = worker["sessions"] + self._placed[worker["id"]]
            taken = worker["resident_bytes"] + sessions * _SESSION_WEIGHT_BYTES
            return taken / worker["memory_bytes"], worker["id"] != self._id

        return str(min(self.workers.values(), key=load)["id"])

    def note_placement(self, worker: str) -> None:
        self._placed[worker] += 1
