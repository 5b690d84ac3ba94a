"""One worker. It serves commands from the cache, checking each answer against Redis."""

import time
from contextlib import suppress
from typing import Any

import msgspec

from gradwire.errors import (
    Conflict,
    Damaged,
    Error,
    Invalid,
    MissingPlugin,
    NoRoom,
    Unavailable,
)
from gradwire_workers.backends import Backend
from gradwire_workers.commands import naming, rewind, verbs, versions
from gradwire_workers.commands.messages import UNCHANGED, Command, Reply
from gradwire_workers.engine import backups, loader, opening, repeats
from gradwire_workers.engine.cache import Cache
from gradwire_workers.engine.call import Call
from gradwire_workers.engine.compute import Compute, SharedLaunchFailed
from gradwire_workers.engine.outdated import Outdated
from gradwire_workers.engine.past import Past
from gradwire_workers.engine.resident import Resident
from gradwire_workers.engine.snapshots import Snapshots
from gradwire_workers.engine.tidier import Tidier
from gradwire_workers.engine.turns import Turns
from gradwire_workers.engine.writer import Writer
from gradwire_workers.runtime.schema import quoted
from gradwire_workers.store import journal, past
from gradwire_workers.store.blobs.payload import Payload
from gradwire_workers.store.blobs.stores import Blobs
from gradwire_workers.store.journal import HeadMoved, Ticket
from gradwire_workers.store.records import Receipt

_MOST_RELOADS = 8
_CLOSING_S = 60.0


class CommitInDoubt(Exception):
    """The head had moved when a commit was sent again, so its first sending may have gone through."""

    def __init__(self, session_id: str) -> None:
        self.session_id = session_id


class Engine:
    def __init__(self, blobs: Blobs, backend: Backend, capacity_bytes: int, worker_id: str) -> None:
        self.id = worker_id
        self._blobs = blobs
        self._link = blobs.link
        self._turns = Turns()
        self._compute = Compute(backend, self._turns)
        self._cache = Cache(capacity_bytes, self._turns.busy)
        self._past = Past(blobs, self._compute)
        self._tidier = Tidier(blobs, self._past)
        self._snapshots = Snapshots(blobs, self._compute, self._cache, self._turns, self._tidier)
        self._writer = Writer(blobs, self._compute, self._cache, self._snapshots, worker_id)
        self._outdated = Outdated(blobs.link, self._cache, self._turns)

    async def submit(
        self, command: Command, payload: Payload | None = None, ticket: Ticket | None = None
    ) -> Reply:
        try:
            if command.version is None:
                return await self._in_turn(Call(command, payload, ticket))
            return await self._read_past(command)
        except MemoryError:
            while self._cache.evict_one():
                pass
            raise NoRoom(f"the worker ran out of memory on {self._compute.backend.name}") from None

    async def _in_turn(self, call: Call) -> Reply:
        command = call.command
        name = command.session
        await self._turns.take(name)
        try:
            for _ in range(_MOST_RELOADS):
                try:
                    return await self._serve(call)
                except CommitInDoubt as doubt:
                    # The write may have applied, so its retry must not reach a new session of the same name.
                    if not verbs.VERBS[command.verb].creates:
                        call.command = msgspec.structs.replace(command, session_id=doubt.session_id)
                except HeadMoved, SharedLaunchFailed:
                    pass
                self._cache.drop(name)
            raise Unavailable(f"other workers keep writing to session {quoted(name)}")
        finally:
            self._cache.end_turn(name)
            self._turns.release(name)

    async def _read_past(self, command: Command) -> Reply:
        """An older version takes no turn, so training goes on meanwhile."""
        resident = self._cache.get(command.session)
        if resident and versions.is_current(resident.session, command.version):
            head = resident.head
            reply = await self._in_turn(Call(command))
            if reply.head == head:
                return reply
        for _ in range(_MOST_RELOADS):
            with suppress(HeadMoved):
                return await self._past.answer(command)
        raise Unavailable(f"version {quoted(command.version)} keeps moving on while it is being read")

    def describe(self) -> dict[str, Any]:
        """What a heartbeat says of this worker."""
        cache = self._cache
        counts = self._compute.counts
        return {
            "device": self._compute.backend.name,
            "memory_bytes": cache.capacity_bytes,
            "resident_bytes": cache.used_bytes,
            "sessions": len(cache.residents),
            "queue_depth": self._turns.depth,
            "batch_size": counts["batched_writes"] / max(1, counts["batches"]),
            "counts": {**counts, "evictions": cache.evictions},
            "seconds": dict(self._writer.seconds),
        }

    async def drop_outdated(self) -> None:
        await self._outdated.drop_some()

    async def close(self) -> None:
        """Writes snapshots, so that the next start replays little."""
        await self._snapshots.tasks.close(_CLOSING_S)
        for name, resident in self._cache.residents.items():
            self._snapshots.request(name, resident)
        await self._snapshots.tasks.close(_CLOSING_S)
        await self._tidier.tasks.close()
        self._compute.close()

    async def _serve(self, call: Call) -> Reply:
        command = call.command
        name = command.session
        verb = verbs.VERBS[command.verb]
        if command.verb == "delete":
            return await self._delete(call)
        if verb.decide:
            call.digest = repeats.digest_of(command, call.payload)
        resident = self._cache.get(name) or await self._load(command)
        if resident is None:
            if not verb.creates:
                raise verbs.missing(name)
            return await self._writer.write(None, call)
        try:
            if verb.needs_arrays or opening.may_write(resident.session, command):
                resident = await self._brought_up_to_date(resident, command)
            if verb.decide:
                return await self._write(resident, call)
            return await self._serve_read(resident, call)
        except Error as error:
            # A refusal is an answer too, and a worker that was paused must not give one from an old cache.
            if not isinstance(error, Unavailable):
                await journal.confirm(self._link, name, resident.head)
            raise

    async def _load(self, command: Command) -> Resident | None:
        name = command.session
        with_arrays = verbs.VERBS[command.verb].needs_arrays
        try:
            resident = await loader.load(self._blobs, self._compute, self._cache, name, with_arrays)
            if resident and not with_arrays and opening.may_write(resident.session, command):
                resident = await loader.load(self._blobs, self._compute, self._cache, name, True)
        except Damaged, MissingPlugin:
            if command.if_exists != "replace":
                raise
            return await loader.damaged_placeholder(self._link, self._compute, name)
        # A snapshot that is due is taken now: the session may be evicted before a queued one gets its turn.
        if resident and self._snapshots.is_due(resident, 0):
            with suppress(MemoryError):
                await self._snapshots.take(name, resident)
        return resident

    async def _brought_up_to_date(self, resident: Resident, command: Command) -> Resident:
        """The session after the writes that are due. If there is no room for them, a read goes on without."""
        # A wake brings the time of its deadline, in case this host's clock is behind the sender's.
        at = command.fields["at"] if command.verb == "wake" else 0.0
        try:
            await self._run_due_writes(command.session, resident, at)
            if write := await opening.write_for(self._link, resident.session, command):
                await self._writer.write(resident, Call(write))
        except NoRoom:
            if (verbs.writes(command) and not verbs.VERBS[command.verb].frees) or command.verb == "wake":
                raise
            if resident.dirty:
                self._cache.drop(command.session)
                reloaded = await self._load(command)
                if reloaded is None:
                    raise HeadMoved from None
                return reloaded
        return resident

    async def _serve_read(self, resident: Resident, call: Call) -> Reply:
        command = call.command
        if command.verb == "backup":
            return await backups.export(self._link, self._compute, self._past, command, resident)
        await journal.confirm(self._link, command.session, resident.head)
        if command.verb == "compact":
            await self._snapshots.take(command.session, resident)
        if command.verb == "tidy":
            await self._tidier.tidy(command.session, resident.session, resident.head)
        if command.verb == "versions":
            listed = await past.segments(self._link, command.session, resident.session.id)
            return await self._answer(resident, call, {"bytes": sum(each.size for each in listed.segments)})
        if command.known_head == resident.head:
            return Reply(UNCHANGED, {})
        return await self._answer(resident, call, {})

    async def _write(self, resident: Resident, call: Call) -> Reply:
        command = call.command
        name = command.session
        receipt = resident.receipts.get(command.key)
        if receipt and command.sequence <= receipt.sequence:
            return await self._repeat(resident, call, receipt)
        if command.session_id not in (None, resident.session.id):
            raise Conflict(f"session {quoted(name)} was replaced while this request was on its way")
        if command.verb == "rewind":
            version = rewind.target(resident.session, verbs.read_request(command, call.body, resident.arrays))
            call.past = await self._past.recall(name, resident.session.id, version)
        resends = self._link.resend_count
        try:
            reply = await self._writer.write(resident, call)
        except HeadMoved:
            if self._link.resend_count == resends:
                raise
            raise CommitInDoubt(resident.session.id) from None
        if verbs.VERBS[command.verb].needs_arrays and verbs.due(resident.session, time.time()):
            try:
                await self._run_due_writes(name, resident)
            except HeadMoved, SharedLaunchFailed, Error, MemoryError:
                resident.dirty = True  # This write stands. The next command reloads, and makes the rest.
            verbs.catch_up(command, reply, resident.session)
        return reply

    async def _repeat(self, resident: Resident, call: Call, receipt: Receipt) -> Reply:
        command = call.command
        repeats.require_answerable(resident.session, command, call.digest, receipt)
        await journal.confirm(self._link, command.session, resident.head)
        self._compute.counts["repeats"] += 1
        reply = await self._answer(resident, call, {**receipt.outcome, "replayed": True})
        reply.status = receipt.status
        return reply

    async def _answer(self, resident: Resident, call: Call, outcome: dict[str, Any]) -> Reply:
        """The reply to a read or a repeat, from the session as it is."""

        def work() -> Reply:
            request = verbs.read_request(call.command, call.body, resident.arrays)
            naming.respell(resident.session, request)
            return verbs.answer(resident.session, request, outcome)

        reply = await self._compute.for_command(resident, call.command, 0, work)
        reply.head = resident.head
        reply.session_id = resident.session.id
        return reply

    async def _run_due_writes(self, name: str, resident: Resident, at: float = 0.0) -> None:
        """Makes the writes that the session's own state calls for."""
        while command := verbs.due(resident.session, max(at, time.time())):
            command.session = name
            try:
                await self._writer.write(resident, Call(command))
            except Invalid as error:
                # The attempt may have spoiled the arrays, so what replaces it starts from the stored session.
                self._cache.drop(name)
                fresh = await loader.load(self._blobs, self._compute, self._cache, name, True)
                if fresh and fresh.head == resident.head:
                    await self._writer.write(fresh, Call(verbs.fallback_command(command, error)))
                raise HeadMoved from None
            # Between rounds a snapshot holds no sums and delays nobody, so one is taken at half the limit.
            if self._snapshots.is_due(resident, resident.log.cost // 2):
                await self._snapshots.take(name, resident)

    async def _delete(self, call: Call) -> Reply:
        command = call.command
        self._cache.drop(command.session)
        # Only a key that the user chose is remembered, or every deletion would leave something behind.
        key = "" if command.sequence else command.key
        expires = command.fields.get("expires")
        try:
            freed = await journal.delete(
                self._link, command.session, command.session_id, key, call.ticket, expires
            )
        except HeadMoved:  # A write has renewed it.
            return Reply(200, {})
        if freed is None:
            raise verbs.missing(command.session)
        await self._blobs.release(freed, erase=True)
        return Reply(204, {})
