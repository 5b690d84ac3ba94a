"""Which workers are alive. This only saves work: the commit script, not a lease, keeps a session safe."""

import asyncio
import time
from collections import Counter
from typing import Any

import msgspec

from gradwire.errors import Unavailable
from gradwire_workers.engine.engine import Engine
from gradwire_workers.redis import keys
from gradwire_workers.redis.link import Link
from gradwire_workers.redis.script import Script
from gradwire_workers.rules.registry import plugin_catalog

BEAT_S = 0.25
DEAD_S = 3.0
_GATHERING_S = 4 * BEAT_S
_SESSION_WEIGHT_BYTES = 1 << 20

# On Redis's clock, and kept out of its file and its replicas: the next beat mends any loss.
_BEAT = Script(
    f"""
    redis.set_repl(redis.REPL_NONE)
    local time = redis.call('TIME')
    local now, live = time[1] * 1000 + math.floor(time[2] / 1000), {{}}
    if ARGV[2] ~= '' then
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
        self.draining = False
        self.alone = False  # this process's worker is the only one
        self.workers: dict[str, dict[str, Any]] = {}
        # The workers list these, since a service need not have their packages.
        self.plugin_rules: list[dict[str, Any]] = []
        self._link = link
        self._id = process_id
        self._placed: Counter[str] = Counter()
        self._heard_at = 0.0
        self._lenient_until = 0.0

    async def beat(self, is_last: bool = False) -> None:
        """A worker's last beat is an empty one, so that nobody mistakes its going for a lost heartbeat."""
        own = msgspec.msgpack.encode(self._figures()) if self.engine or is_last else b""
        (live,) = await self._link.send(keys.FLEET, _BEAT(keys.FLEET, self._id, own))
        now = time.monotonic()
        heard: dict[str, Any] = {}
        self.plugin_rules = []
        for raw_id, age_ms, packed in live:
            worker = raw_id.decode()
            figures = msgspec.msgpack.decode(packed)
            if figures is None:  # The worker has shut down.
                heard[worker] = None
            else:
                self.plugin_rules += figures.pop("rules", ())
                heard[worker] = {"id": worker, "heartbeat_age_s": age_ms / 1000, **figures}
        # After a stall, restart or failover of Redis, the first worker to beat would get every session.
        # So for a moment, the workers that were alive before it still count.
        if now - self._heard_at > DEAD_S / 2:
            self._lenient_until = now + _GATHERING_S
        for worker, figures in self.workers.items():
            age_s = figures["heartbeat_age_s"] + now - self._heard_at
            if now < self._lenient_until or age_s < DEAD_S:
                heard.setdefault(worker, {**figures, "heartbeat_age_s": age_s})
        self.workers = {worker: heard[worker] for worker in sorted(heard) if heard[worker]}
        self.alone = self.workers.keys() == {self._id}
        self._heard_at = now
        self._placed.clear()

    def _figures(self) -> dict[str, Any] | None:
        if self.engine is None:
            return None
        figures = {**self.engine.describe(), "draining": self.draining}
        if rules := plugin_catalog():
            figures["rules"] = rules
        return figures

    async def choices(self, needed_bytes: int) -> list[str]:
        """As `fit`, but never empty. It waits a moment, since a new Redis master knows no worker at first."""
        give_up = time.monotonic() + _GATHERING_S
        while True:
            if workers := self.fit(needed_bytes):
                return workers
            if time.monotonic() > give_up:
                raise Unavailable("no worker is alive; start one with `gradwire worker`")
            await asyncio.sleep(BEAT_S / 5)

    def fit(self, needed_bytes: int) -> list[str]:
        """The workers that could take a session, the least loaded first; on a tie, this process's own."""
        loads = []
        for name, worker in self.workers.items():
            if worker["memory_bytes"] >= needed_bytes and not worker["draining"]:
                sessions = worker["sessions"] + self._placed[name]
                taken = worker["resident_bytes"] + sessions * _SESSION_WEIGHT_BYTES
                loads.append((taken / worker["memory_bytes"], name != self._id, name))
        return [name for _, _, name in sorted(loads)]

    def note_placement(self, worker: str) -> None:
        self._placed[worker] += 1
