"""One write: decide, apply, commit, and only then answer."""

import asyncio
import json
import time
from functools import partial
from typing import Any

from gradwire.dtypes import Tensor
from gradwire.errors import NoRoom
from gradwire_workers.commands import lifecycle
from gradwire_workers.commands.decision import Decision, Request
from gradwire_workers.commands.footprint import footprint as footprint_of
from gradwire_workers.commands.messages import Command, Reply
from gradwire_workers.commands.verbs import VERBS, answer, decide
from gradwire_workers.engine.cache import Cache
from gradwire_workers.engine.compute import Compute
from gradwire_workers.engine.resident import Resident, log_cost
from gradwire_workers.engine.snapshots import Snapshots
from gradwire_workers.redis import keys
from gradwire_workers.redis.link import Link
from gradwire_workers.session.arrays import Arrays, Pending
from gradwire_workers.session.entry import Entry, apply_effects, reproducible, results
from gradwire_workers.session.state import Session
from gradwire_workers.store import index, journal
from gradwire_workers.store.blobs.base import BlobStore
from gradwire_workers.store.blobs.payload import Payload
from gradwire_workers.store.records import Receipt, new_head

_SPARE_REDIS_BYTES = 2 << 20


class Writer:
    def __init__(
        self, link: Link, blobs: BlobStore, compute: Compute, cache: Cache, snapshots: Snapshots, owner: str
    ) -> None:
        self._blobs = blobs
        self._link = link
        self._compute = compute
        self._cache = cache
        self._snapshots = snapshots
        self._owner = owner
        self.seconds = dict.fromkeys(("decide", "update", "commit"), 0.0)

    async def write(
        self,
        old: Resident | None,
        command: Command,
        payload: Payload | None,
        digest: int,
        ticket: journal.Ticket | None,
    ) -> Reply:
        """The caller holds the session's turn, and drops the session if this leaves it dirty."""
        name = command.session
        compute = self._compute
        started = time.perf_counter()
        body = payload.data if payload else None
        size = 0 if body is None else body.size
        arrays = old.arrays if old else Arrays(compute.backend)
        weight = size + (old.footprint if old else 0)
        request, decision = await compute.call(
            weight, decide, old.session if old else None, command, body, arrays
        )
        session = decision.session
        if old and session is old.session and VERBS[command.verb].creates:  # It was kept, by `if_exists`.
            await journal.confirm(self._link, name, old.head)
            return answer(session, request, {})
        fresh = old is None or session.id != old.session.id
        resident = old if old and not fresh else Resident(Session(), Arrays(compute.backend))
        reshaped = (
            session.tensors is not resident.session.tensors or session.settings != resident.session.settings
        )
        footprint = footprint_of(session) if reshaped else resident.footprint
        if fresh:
            self._cache.drop(name)
            request.arrays = resident.arrays
        await self._make_room(name, resident, footprint, size, reshaped)
        decided = time.perf_counter()

        resident.dirty = True
        entry, logged, reply = await compute.apply(
            size + footprint,
            partial(
                apply_effects, session, decision.effects, resident.arrays, decision.derived or request.inputs
            ),
            partial(_entry_and_reply, resident.session, request, decision),
        )
        applied = time.perf_counter()

        own = None if logged is None else Payload(self._blobs, name, logged)
        write = self._record(resident, request, decision, entry, digest)
        write.base = old.head if old else ""
        write.ticket = ticket
        write.payload = (own or payload) if entry.effects else None
        if old and fresh:
            write.inherited = old.lasting_receipts()
        if reshaped:
            write.fields["summary"] = json.dumps(lifecycle.summary(session))
        await self._commit(name, write, decision, own, replaced=old if fresh else None)

        cost = log_cost(write.payload.blob if write.payload else None, footprint)
        resident.advance(session, write, footprint, cost)
        self._cache.keep(name, resident)
        if resident.snapshot_due(cost, self._cache.log_allowance_bytes):
            self._snapshots.request(name, resident)
        seconds = self.seconds
        seconds["decide"] += decided - started
        seconds["update"] += applied - decided
        seconds["commit"] += time.perf_counter() - applied
        compute.counts["writes"] += 1
        reply.status = decision.status
        return reply

    async def _make_room(
        self, name: str, resident: Resident, footprint: int, size: int, reshaped: bool
    ) -> None:
        if reshaped:
            await self._cache.reserve(name, footprint)
        if resident.must_wait_for_snapshot(size):
            await self._snapshot_now(name, resident)
        # Without room for a snapshot the log could never shrink, so a write must leave that much.
        prefix = keys.session(name)
        keep = footprint + _SPARE_REDIS_BYTES
        if await self._link.has_room(prefix, size + 1024, keep):
            return
        if resident.log_bytes > footprint or resident.installing:
            await self._snapshot_now(name, resident)
        if not await self._link.has_room(prefix, 0, keep):
            raise NoRoom(
                f"Redis is too near its maxmemory to keep {keep} bytes free for the session's next snapshot; "
                "delete sessions, or give it more memory"
            )

    async def _snapshot_now(self, name: str, resident: Resident) -> None:
        await self._snapshots.take(name, resident)
        if resident.installing:
            await asyncio.shield(resident.installing)

    def _record(
        self, resident: Resident, request: Request[Any], decision: Decision, entry: Entry, digest: int
    ) -> journal.Write:
        command = request.command
        session = decision.session
        now = request.now
        outcome = {**decision.outcome, "applied_version": session.version}
        history = decision.history
        fields = {"version": session.version if session.tensors else -1, "step": session.step, "updated": now}
        return journal.Write(
            head=new_head(),
            position=resident.position + 1,
            entry=entry,
            fields=fields if resident.position else {**fields, "id": session.id, "owner": self._owner},
            key=command.key,
            receipt=Receipt(command.sequence, digest, now, decision.status, outcome, command.if_exists),
            forget=resident.expired_receipts(now, command.key),
            history=None if history is None else {"version": session.version, "time": now, **history},
        )

    async def _commit(
        self,
        name: str,
        write: journal.Write,
        decision: Decision,
        own: Payload | None,
        replaced: Resident | None,
    ) -> None:
        link = self._link
        fresh = write.position == 1
        try:
            if own:
                await own.complete()
            if fresh:
                await index.add(link, name, decision.session.id)
            if decision.deadline is not None:
                await index.add_deadline(link, name, decision.deadline)
            await journal.commit(link, name, write)
        except (NoRoom, journal.Withdrawn, journal.Unstaged, journal.HeadMoved):
            # Only a verdict proves that this commit is not still on its way; otherwise the sweep tidies up.
            if fresh and (await journal.identify(link, name))[0] != decision.session.id:
                await index.remove(link, name, decision.session.id)
            raise
        finally:
            if own and own.needs_discard:
                self._snapshots.tasks.start(own.discard())
        if fresh and time.time() - decision.session.created > index.ABANDONED_S / 2:
            await index.add(link, name, decision.session.id)  # it took so long that a sweep may have passed
        if replaced:
            self._snapshots.tasks.start(index.remove(link, name, replaced.session.id))


def _entry_and_reply(
    before: Session, request: Request[Any], decision: Decision, pending: Pending
) -> tuple[Entry, Tensor | None, Reply]:
    """The entry for a write that has been applied, its body if that is not the request's, and the reply."""
    inputs = decision.derived or request.inputs
    effects = decision.effects
    field = VERBS[request.command.verb].untagged
    logged = None
    if not reproducible(effects):  # Another backend would replay other bits, so the log holds the result.
        (effects, logged) = results(effects, request.arrays, inputs, pending)
        field = "parameters"
    elif effects and (decision.derived or inputs.altered):
        logged = inputs.pack()
    # Before the commit, because a reply that cannot be made must refuse the write.
    reply = answer(decision.session, request, decision.outcome)
    return Entry.between(before, decision.session, effects, field), logged, reply
