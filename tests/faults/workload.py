"""Concurrent writers and readers that record every call, over plain HTTP so that no SDK hides a failure."""

import http.client
import itertools
import json
import random
import secrets
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from gradwire import codec
from tests.faults.checker import OK, REFUSED, UNKNOWN, Call, View, check
from tests.support.processes import eventually

LEDGER = 1024
INLINE, ONE_CHUNK, TWO_CHUNKS = 8, 10_000, 270_000  # elements of ballast
_EDGE = np.float32([3e38])
_BINARY = {"Content-Type": codec.MEDIA_TYPE, "Accept": codec.MEDIA_TYPE}


@dataclass
class Lane:
    """A series of sessions of one size: when a ledger is full, the next session takes over."""

    ballast: int
    weight: int
    name: str = ""
    used: int = LEDGER
    lock: threading.Lock = field(default_factory=threading.Lock)


class Workload:
    """Runs inside `with`. A subclass may change `SETTINGS`, `request` and `final`."""

    SETTINGS = {"optimizer": {"name": "sgd", "lr": 1.0}}

    def __init__(
        self, ports, seed=0, lanes=((INLINE, 12), (INLINE, 12), (ONE_CHUNK, 6), (TWO_CHUNKS, 1)), writers=6
    ):
        self.ports = list(ports)
        self.lanes = [Lane(*lane) for lane in lanes]
        self.calls = []
        self.sessions = []
        self.statuses = Counter()
        self.acknowledged = Counter()
        self.surprises = []
        self.detour = None  # the port of a proxy, which then gets a share of the writes
        self._seed = seed
        self._writers = writers
        self._clock = itertools.count()
        self._stop = threading.Event()
        self._local = threading.local()

    def __enter__(self):
        for lane in self.lanes:
            self._renew(lane, random.Random(self._seed))
        kinds = itertools.islice(itertools.cycle(["key", "none", "sequence"]), self._writers)
        self._pool = ThreadPoolExecutor(self._writers + 2)
        self._loops = [
            self._pool.submit(self._loop, kind, random.Random(self._seed * 1000 + i))
            for i, kind in enumerate([*kinds, "read", "wait"])
        ]
        return self

    def __exit__(self, failure, *_):
        self._stop.set()
        self._abandoned = failure is not None
        self._pool.shutdown()
        if not failure:
            for loop in self._loops:
                loop.result()

    _abandoned = False

    def progress(self, writes=1):
        """Waits until every lane has had more writes acknowledged."""
        goal = [self.acknowledged[i] + writes for i in range(len(self.lanes))]

        def reached():
            for loop in self._loops:
                assert not loop.done(), loop.exception()
            return all(self.acknowledged[i] >= count for i, count in enumerate(goal))

        eventually(reached, 120, "progress in every session")

    def violations(self):
        """Checks the history, once the workload has stopped."""
        return check(self.calls, {name: self.final(name) for name in self.sessions}) + self.surprises

    def final(self, name):
        status, reply = self.persist(random.Random(0), "GET", f"/v1/sessions/{name}/parameters")
        assert status == 200, reply
        return view_of(reply)

    def request(self, lane, name, number, rng):
        """The path and body of a write, and whether the service must refuse it."""
        ledger = np.zeros(LEDGER, np.float32)
        ballast = np.full(lane.ballast, -1, np.float32)
        ledger[number] = -1
        gradients = {"ledger": ledger, "ballast": ballast}
        luck = rng.random()
        if luck < 0.01:
            gradients["edge"] = -_EDGE  # found only once the other tensors have moved
        elif luck < 0.02:
            ballast[-1] = np.nan
        return f"/v1/sessions/{name}/step", codec.pack({}, gradients).tobytes(), luck < 0.02

    def send(self, port, method, path, body=None, headers=None):
        """One attempt: its status, which is 0 if no answer came, and its body."""
        pool = vars(self._local).setdefault("connections", {})
        connection = pool.pop(port, None) or http.client.HTTPConnection("127.0.0.1", port, timeout=60)
        try:
            connection.request(method, path, body, _BINARY | (headers or {}))
            response = connection.getresponse()
            status = response.status
            reply = response.read()
            pool[port] = connection
        except OSError, http.client.HTTPException:
            connection.close()
            status = 0
            reply = b""
        self.statuses[status] += 1
        return status, reply

    def persist(self, rng, method, path, body=None, headers=None, first_port=None, again=(0, 429, 503)):
        give_up = time.monotonic() + 180
        status, reply = self.send(first_port or rng.choice(self.ports), method, path, body, headers)
        while status in again and time.monotonic() < give_up and not self._abandoned:
            time.sleep(0.02)
            status, reply = self.send(rng.choice(self.ports), method, path, body, headers)
        return status, reply

    def _renew(self, lane, rng):
        name = f"ledger-{self.lanes.index(lane)}-{secrets.token_hex(4)}"
        tensors = {"ledger": np.zeros(LEDGER, np.float32), "ballast": np.zeros(lane.ballast, np.float32)}
        body = codec.pack(self.SETTINGS, {**tensors, "edge": _EDGE}).tobytes()
        path = f"/v1/sessions/{name}"
        headers = {"Idempotency-Key": name}
        status, reply = self.persist(rng, "PUT", path, body, headers, again=(0, 429, 503, 507))
        assert status == 201, reply
        self.sessions.append(name)
        lane.name = name
        lane.used = 0

    def _loop(self, kind, rng):
        own_key = secrets.token_hex(8)
        weights = [lane.weight for lane in self.lanes]
        for sequence in itertools.count(1):
            if self._stop.is_set():
                break
            (index,) = rng.choices(range(len(self.lanes)), weights)
            if kind in ("read", "wait"):
                self._read(self.lanes[index].name, kind, rng)
            elif kind == "sequence":
                self._write(index, {"Idempotency-Key": own_key, "Idempotency-Sequence": sequence}, rng)
            else:
                self._write(index, {"Idempotency-Key": f"{own_key}-{sequence}"} if kind == "key" else {}, rng)
        for connection in vars(self._local).get("connections", {}).values():
            connection.close()

    def _write(self, index, headers, rng):
        lane = self.lanes[index]
        with lane.lock:
            if lane.used == LEDGER:
                self._renew(lane, rng)
            name = lane.name
            number = lane.used
            lane.used = lane.used + 1
        path, body, bad = self.request(lane, name, number, rng)
        port = self.detour if rng.random() < 0.5 else None
        start = next(self._clock)
        status, reply = self.persist(rng, "POST", path, body, headers, port, (0, 429, 503) if headers else ())
        outcome = OK if status == 200 else UNKNOWN if status in (0, 500, 503) else REFUSED
        self._record(
            Call(name, number, start, next(self._clock), outcome), status, reply, 422 if bad else 200
        )
        if outcome == OK:
            self.acknowledged[index] += 1
        elif status != 422:
            time.sleep(0.02)

    def _read(self, name, kind, rng):
        query = ""
        if kind == "wait":
            seen = vars(self._local).setdefault("seen", {})
            query = f"?after={seen.get(name, 0)}&wait=0.05"
        start = next(self._clock)
        status, reply = self.send(rng.choice(self.ports), "GET", f"/v1/sessions/{name}/parameters{query}")
        call = Call(name, None, start, next(self._clock), OK if status == 200 else UNKNOWN)
        self._record(call, status, reply, 200)
        if kind == "wait" and call.view:
            seen[name] = call.view.version
        time.sleep(0.03)

    def _record(self, call, status, reply, expected):
        if status == 200 and not reply.startswith(b'{"'):
            call.view = view_of(reply)
        if status not in (expected, 0, 204, 429, 503, 507):
            detail = json.loads(reply)["detail"] if status >= 400 else ""
            self.surprises.append(
                ("wrong status", call.session, f"{status} for write {call.write}: {detail}")
            )
        self.calls.append(call)


def view_of(reply):
    fields, tensors = codec.decode(np.frombuffer(reply, np.uint8))
    return View.of(fields["version"], tensors)
