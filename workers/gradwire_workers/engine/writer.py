"""One write: decide, apply, commit, and only then answer."""

import json
import time
from functools import partial
from typing import Any

from gradwire.dtypes import Tensor
from gradwire.errors import NoRoom
from gradwire_workers.commands import lifecycle
from gradwire_workers.commands.decision import Decision, Request
from gradwire_workers.commands.footprint import extra_bytes
from gradwire_workers.commands.footprint import footprint as footprint_of
from gradwire_workers.commands.messages import Reply
from gradwire_workers.commands.verbs import VERBS, answer, decide, work_bytes
from gradwire_workers.engine import backups, commits
from gradwire_workers.engine.cache import Cache
from gradwire_workers.engine.call import Call
from gradwire_workers.engine.compute import Compute
from gradwire_workers.engine.log_size import LOG_ALLOWANCE_BYTES
from gradwire_workers.engine.resident import Resident
from gradwire_workers.engine.snapshots import Snapshots, compact_at
from gradwire_workers.session.arrays import Arrays, Pending
from gradwire_workers.session.entry import Entry, apply_effects, reproducible, results
from gradwire_workers.session.state import Session
from gradwire_workers.store import index, journal
from gradwire_workers.store.blobs.base import IN_REDIS
from gradwire_workers.store.blobs.payload import Payload
from gradwire_workers.store.blobs.stores import Blobs

_ENTRY_BYTES = 1024  # About what an entry takes in Redis beside its body.
_SMALL_STATES = 3  # A session's state is about this many times its gradient.


class Writer:
    def __init__(
        self, blobs: Blobs, compute: Compute, cache: Cache, snapshots: Snapshots, owner: str
    ) -> None:
        self._blobs = blobs
        self._link = blobs.link
        self._compute = compute
        self._cache = cache
        self._snapshots = snapshots
        self._owner = owner
        self.seconds = dict.fromkeys(("decide", "update", "commit"), 0.0)

    async def write(self, old: Resident | None, call: Call) -> Reply:
        """The caller holds the session's turn, and drops the session if this leaves it dirty."""
        started = time.perf_counter()
        name = call.command.session
        size = call.payload.data.size if call.payload else 0
        request, decision = await self._decide(old, call, size)
        session = decision.session
        if old and session is old.session and VERBS[call.command.verb].creates:  # `if_exists` has kept it.
            await journal.confirm(self._link, name, old.head)
            return answer(session, request, {})
        if old and session.id == old.session.id:
            resident = old
        else:
            self._cache.drop(name)
            resident = Resident(Session(), Arrays(self._compute.backend))
            request.arrays = resident.arrays
        footprint = resident.footprint
        resized = _may_change_size(resident.session, session)
        if session.labels is not resident.session.labels:
            footprint += extra_bytes(session) - extra_bytes(resident.session)
        if resized:
            footprint = footprint_of(session)
        if resized or footprint > resident.footprint:
            await self._cache.reserve(name, footprint)
        if decision.free_states:
            await self._require_room(name, resident, footprint, decision.free_states, call.payload)
        decided = time.perf_counter()

        resident.dirty = True
        inputs = decision.derived or request.inputs
        entry, logged, reply = await self._compute.apply(
            size + work_bytes(session, call.command, footprint),
            partial(apply_effects, session, decision.effects, resident.arrays, inputs),
            partial(_entry_and_reply, resident.session, request, decision),
        )
        applied = time.perf_counter()

        write = commits.describe(resident, call, decision, entry, request.now)
        write.payload = self._payload_to_log(resident, call, logged) if entry.effects else None
        write.fields["compact_at"] = compact_at(resident, session, size, footprint, request.now)
        if resized:
            write.fields["summary"] = json.dumps(lifecycle.summary(session))
        if resident is not old:
            write.fields |= {"id": session.id, "owner": self._owner}
            write.base = old.head if old else ""
            backups.start_with_rows(write, old, decision)
        try:
            if decision.backed_up_versions:
                async with backups.staged_versions(self._blobs, name, write, decision):
                    await self._commit(name, write, session, old)
            else:
                await self._commit(name, write, session, old)
        finally:
            if write.payload and write.payload is not call.payload:
                write.payload.release()

        self._note_commit(name, resident, session, write, footprint)
        self.seconds["decide"] += decided - started
        self.seconds["update"] += applied - decided
        self.seconds["commit"] += time.perf_counter() - applied
        reply.status = decision.status
        return reply

    async def _decide(self, old: Resident | None, call: Call, size: int) -> tuple[Request[Any], Decision]:
        session = old.session if old else None
        arrays = old.arrays if old else Arrays(self._compute.backend)
        decoded = call.payload.decoded if call.payload else None
        work = partial(decide, session, call.command, call.body, arrays, call.past, decoded)
        return await self._compute.for_command(old, call.command, size, work)

    async def _require_room(
        self, name: str, resident: Resident, footprint: int, states: int, payload: Payload | None
    ) -> None:
        """Without room for a snapshot the log could never shrink, so a write must leave that much."""
        if self._snapshots.must_wait(resident, payload.data.size if payload else 0):
            await self._snapshots.take_and_wait(name, resident)
        entry_bytes = _ENTRY_BYTES + (payload.data.size if payload and payload.store == IN_REDIS else 0)
        in_redis = self._snapshots.are_in_redis(footprint)
        if await self._blobs.room.lack(name, entry_bytes, states * footprint, in_redis) is None:
            return
        await self._blobs.drop_spares()
        if resident.log.cost > footprint or resident.installing:
            await self._snapshots.take_and_wait(name, resident)
            await self._blobs.drop_spares()
        if refusal := await self._blobs.room.lack(name, 0, states * footprint, in_redis):
            raise refusal

    def _payload_to_log(self, resident: Resident, call: Call, logged: Tensor | None) -> Payload | None:
        """The request's own body, unless the write has made another for the log."""
        name = call.command.session
        outside = self._blobs.outside
        body = call.body if logged is None else logged
        if body is None:
            return None
        # A large table's log may hold thousands of sparse steps, which must not fill Redis.
        if outside and resident.log.in_redis > LOG_ALLOWANCE_BYTES and body.size < outside.least_bytes:
            return Payload(self._blobs, name, body, store=outside.name)
        return call.payload if logged is None else Payload(self._blobs, name, logged)

    async def _commit(self, name: str, write: journal.Write, session: Session, old: Resident | None) -> None:
        """The fleet's lists cannot change in the commit. They gain entries before it, and lose them after."""
        link = self._link
        is_new = write.position == 1
        try:
            if write.payload:
                await write.payload.complete()
            if is_new:
                await index.add(link, name, session.id)
            if write.fields.get("deadline"):
                await index.add_deadline(link, name, write.fields["deadline"])
            freed = await journal.commit(link, name, write)
        except NoRoom, journal.Withdrawn, journal.Unstaged, journal.HeadMoved:
            # Only a verdict proves that this commit is not still on its way. Otherwise the patrol cleans up.
            if is_new and (await journal.identify(link, name))[0] != session.id:
                await index.remove(link, name, session.id)
            raise
        if is_new and time.time() - session.created > index.ABANDONED_S / 2:
            await index.add(link, name, session.id)  # It took so long that the patrol may have removed it.
        later = self._blobs.tasks.start
        if (
            old
            and old.deadline
            and (is_new or "deadline" in write.fields)
            and write.fields.get("deadline") != old.deadline
        ):
            later(index.remove_deadline(link, name, old.deadline))
        if old and is_new:
            later(index.remove(link, name, old.session.id))
            later(self._blobs.release(freed, erase=True))

    def _note_commit(
        self, name: str, resident: Resident, session: Session, write: journal.Write, footprint: int
    ) -> None:
        resident.advance(session, write, footprint)
        cost = resident.log.add(write.payload.blob if write.payload else None, footprint)
        self._cache.keep(name, resident)
        if self._snapshots.is_due(resident, cost):
            self._snapshots.request(name, resident)
        self._compute.counts["writes"] += 1
        outside = self._blobs.outside
        if outside and footprint < outside.least_bytes * _SMALL_STATES:
            outside.small_commit_at = time.monotonic()


def _may_change_size(before: Session, after: Session) -> bool:
    return after.tensors is not before.tensors or after.settings != before.settings


def _entry_and_reply(
    before: Session, request: Request[Any], decision: Decision, pending: Pending
) -> tuple[Entry, Tensor | None, Reply]:
    """The entry for a write that has been applied, its body if that is not the request's, and the reply."""
    inputs = decision.derived or request.inputs
    effects = decision.effects
    field = VERBS[request.command.verb].untagged
    logged = None
    if not reproducible(effects):  # Another backend would replay other bits, so the log holds the result.
        effects, logged = results(effects, request.arrays, inputs, pending)
        field = "parameters"
    elif effects and (decision.derived or inputs.altered):
        logged = inputs.pack()
    # The reply is made before the commit, because one that cannot be made must refuse the write.
    reply = answer(decision.session, request, decision.outcome)
    return Entry.between(before, decision.session, effects, field), logged, reply
