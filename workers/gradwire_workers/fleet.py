"""The workers' facade: all that the service, or a lone worker process, needs of the layers below."""

import asyncio
import os
import secrets
import socket
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from gradwire import buffers, codec, keys
from gradwire.dtypes import Tensor
from gradwire.errors import Damaged, Error, MissingPlugin, NoRoom, NotFound, Overloaded
from gradwire_workers import backends
from gradwire_workers.commands import requests, verbs
from gradwire_workers.commands.federated import identity
from gradwire_workers.commands.messages import Command, Reply
from gradwire_workers.dispatch import audit, mailbox
from gradwire_workers.dispatch.inbox import Inbox
from gradwire_workers.dispatch.reads import Reads
from gradwire_workers.dispatch.roster import BEAT_S, Roster
from gradwire_workers.dispatch.router import Router
from gradwire_workers.engine.engine import Engine
from gradwire_workers.plugins.installed import installed
from gradwire_workers.redis.durability import Durability, connect
from gradwire_workers.runtime import garbage, machine, names
from gradwire_workers.runtime.tasks import Tasks
from gradwire_workers.store import events, index, scores
from gradwire_workers.store.blobs import pairing, stores
from gradwire_workers.store.blobs.base import IN_REDIS
from gradwire_workers.store.blobs.payload import Payload
from gradwire_workers.store.blobs.stores import Blobs
from gradwire_workers.store.patrol import Patrol

_DRAIN_S = 30.0
_CLEAN_UP_S = 2.0


def host() -> str:
    """How a worker's id starts."""
    return socket.gethostname()[:64]


def _site_of(command: Command, payload: Payload) -> str | None:
    """The client that the token proves, or else the one that the body names."""
    if command.client is not None:
        return command.client
    try:
        payload.decoded = payload.decoded or verbs.decode(command, payload.data)
    except Error:  # It is for the worker to refuse the body.
        return None
    fields, _ = payload.decoded
    return identity.claimed(fields)


@dataclass(frozen=True)
class Options:
    """With `device` None, this process has no worker of its own."""

    redis_url: str
    durability: Durability = "disk"
    replicas: int | None = None
    device: str | None = "auto"
    memory_bytes: int | None = None
    process_id: str | None = None
    blobs: str | None = None  # As `--blobs`. By default they are in Redis.
    redis_folder: Path | None = None  # Where Redis writes its file, if that is on this host.


class Fleet:
    """One process's part in the fleet."""

    def __init__(self, blobs: Blobs, options: Options) -> None:
        link = blobs.link
        self.link = link
        self.blobs = blobs
        self._patrol = Patrol(link)
        self._durability = options.durability
        self.id = options.process_id or f"{host()}-{os.getpid()}-{secrets.token_hex(3)}"
        self.backend = None if options.device is None else backends.select(options.device)
        self._plugins = installed()  # Now, since importing one in a request would hold up every session.
        self._engine = None
        self._inbox = None
        if self.backend:
            self.backend.prepare()
            capacity = options.memory_bytes or machine.session_memory(self.backend.memory_bytes)
            self._engine = Engine(blobs, self.backend, capacity, self.id)
            self._inbox = Inbox(blobs, self._engine)
        self._cleanups = Tasks()
        self._loops = Tasks()
        self._roster = Roster(link, self.id, self._engine)
        self._router = Router(link, self.id, self._roster, self._cleanups)
        self.reads = Reads(link, self._router, self._loops)
        self._awaited_deadlines: set[tuple[str, float]] = set()

    @classmethod
    @asynccontextmanager
    async def open(cls, options: Options) -> AsyncIterator[Fleet]:
        async with AsyncExitStack() as stack:
            link = await connect(options.redis_url, options.durability, options.replicas)
            stack.push_async_callback(link.close)
            outside = stores.open_store(options.blobs or IN_REDIS)
            await pairing.pair(link, outside)
            fleet = cls(Blobs(link, outside, options.redis_folder), options)
            stack.push_async_callback(fleet._close)
            await fleet._roster.beat()
            fleet._loops.repeat("heartbeat", fleet._heartbeat, BEAT_S)
            fleet._loops.repeat("deadlines", fleet._await_deadlines, BEAT_S)
            fleet._loops.repeat("clean-up", fleet._clean_up, _CLEAN_UP_S)
            fleet._loops.repeat("mailbox", mailbox.Reader(link, fleet.id, fleet._deliver).deliver_next, 0)
            if fleet._engine:
                fleet._loops.repeat("patrol", fleet._do_what_is_due, _CLEAN_UP_S)
                fleet._loops.repeat("sweep", fleet.blobs.sweep, stores.SWEEP_S)
            yield fleet

    def banner(self) -> list[str]:
        """Lines that say how this process is set up."""
        device = f"{self.backend.name} ({self.backend.reason})" if self.backend else "none (--no-worker)"
        count = self.link.quorum.full
        replicas = f", confirmed by {count} replica(s)" if count else ""
        return [
            f"device      {device}",
            f"durability  {self._durability}{replicas}",
            f"redis       {self.link.address.shown}",
            f"blobs       {self.blobs.outside.address if self.blobs.outside else 'in Redis'}",
            *(f"plug-in     {line}" for line in self._plugins),
        ]

    def payload(self, session: str, buffer: Tensor) -> Payload:
        """A write's body. Report its progress with `advance`, and hand it to `submit` or release it."""
        return Payload(self.blobs, session, buffer)

    async def submit(self, command: Command, payload: Payload | None = None) -> Reply:
        verb = verbs.VERBS[command.verb]
        version = None
        try:
            if payload:
                await payload.complete()
            if command.key and payload and verb.of_site:
                reply = await self._router.submit(
                    identity.scoped(command, _site_of(command, payload)), payload
                )
            elif command.key or not verbs.writes(command):
                reply = await self._router.submit(command, payload)
            else:
                # The router and the link both repeat a write when in doubt, so every write needs a key.
                with keys.borrow() as (command.key, command.sequence):
                    reply = await self._router.submit(command, payload)
            if verb.keeps_turn:
                version = reply.fields.get("version")
            return reply
        except Error as error:
            if payload and verb.of_site:
                await audit.refused(self.link, command, _site_of(command, payload), error)
            raise
        finally:
            self.reads.notify_write(command.session, version)
            if payload:
                payload.release()

    async def export(self, command: Command) -> Reply:
        """A checkpoint or a backup. It is in the audit trail before it leaves."""
        reply = await self.submit(command)
        await audit.exported(self.link, command)
        return reply

    async def fork(self, command: Command, body: Tensor) -> Reply:
        """Restores the checkpoint of `command.session` under the name and changes that `body` holds."""
        fields, _ = codec.decode(body)
        fork = requests.Fork.parse(fields)
        target = names.check(fork.name)
        export = Command("checkpoint", command.session, version=fork.version, session_id=command.session_id)
        source = (await self.submit(export)).body
        assert source is not None
        changes = {name: value for name, value in fields.items() if name not in ("name", "version")}
        restore = msgspec.structs.replace(
            command,
            verb="restore",
            session=target,
            fields={"changes": changes},
            origin=command.session,
            origin_version=fork.version,
            from_json=False,
            session_id=None,
        )
        reply = await self.submit(restore, self.payload(target, source))
        if reply.status == 201 and target != command.session:
            version = reply.fields.get("applied_version", reply.fields["version"])
            await audit.forked(self.link, command, target, version)
        return reply

    async def sessions(self, after: str, search: str, limit: int) -> dict[str, Any]:
        sessions, cursor = await index.page(self.link, after, search, limit)
        return {"sessions": sessions, "next": cursor}

    async def history(self, session: str, after: int, limit: int) -> dict[str, Any]:
        page = await index.history(self.link, session, after, limit)
        if page is None:
            raise verbs.missing(session)
        return {"history": page[0], "next": page[1]}

    async def events(self, session: str, after: int, limit: int) -> dict[str, Any]:
        page = await events.page(self.link, session, after, limit)
        if page is None:
            raise verbs.missing(session)
        return {"events": page[0], "next": page[1]}

    async def evaluations(self, session: str, after: int) -> dict[str, Any]:
        if await index.place(self.link, session) is None:
            raise verbs.missing(session)
        rows = [row for kind in scores.KINDS for row in await scores.read(self.link, session, kind, after)]
        rows.sort(key=lambda row: (row.version, row.kind != "training"))
        records = [
            {"version": row.version, "kind": row.kind, "time": row.time, **msgspec.structs.asdict(site)}
            for row in rows
            for site in row.sites
        ]
        return {"evaluations": records}

    async def workers(self) -> list[dict[str, Any]]:
        """The live workers, as Redis knows them now."""
        await self._roster.beat()
        return self.last_known_workers()

    def last_known_workers(self) -> list[dict[str, Any]]:
        return list(self._roster.workers.values())

    def plugin_rules(self) -> list[dict[str, Any]]:
        """The catalog's entry for each plug-in rule of each live worker."""
        return self._roster.plugin_rules

    def failing_jobs(self) -> list[str]:
        """The background jobs whose latest run failed."""
        return sorted(self._loops.failing)

    async def _heartbeat(self) -> None:
        garbage.collect()
        buffers.trim()
        await self._roster.beat()

    async def _await_deadlines(self) -> None:
        if self._roster.engine:
            due = await index.deadlines(self.link, time.time() + 2 * BEAT_S)
            for deadline in set(due) - self._awaited_deadlines:
                self._awaited_deadlines.add(deadline)
                self._loops.start(self._wake(*deadline))

    async def _clean_up(self) -> None:
        """Frees what faults left behind, a little at a time."""
        await self.link.recount()
        if self._engine and self._inbox:
            self._inbox.forget_old()
            await self._engine.drop_outdated()
        if self.blobs.outside:
            await self.blobs.outside.drop_spares(everything=False)

    async def _do_what_is_due(self) -> None:
        for command in await self._patrol.next_due():
            with suppress(NotFound, Damaged, MissingPlugin, NoRoom, Overloaded):
                await self.submit(command)

    async def _wake(self, session: str, at: float) -> None:
        try:
            await asyncio.sleep(at - time.time())
            with suppress(NotFound, Damaged):
                await self.submit(Command("wake", session, fields={"at": at}))
            await index.remove_deadline(self.link, session, at)
        except NoRoom, MissingPlugin:
            await asyncio.sleep(_CLEAN_UP_S)  # The deadline stays, so this is tried again.
        finally:
            self._awaited_deadlines.discard((session, at))

    def _deliver(self, mail: mailbox.Mail) -> None:
        if isinstance(mail, mailbox.Answer):
            self._router.deliver(mail)
        elif self._inbox:
            self._inbox.deliver(mail)

    async def _close(self) -> None:
        if self._inbox:
            # Orders that were taken are finished; new ones bounce until their senders hear of the drain.
            self._inbox.open = False
            self._roster.draining = True
            await self._inbox.tasks.close(_DRAIN_S)
            self._roster.engine = None
            with suppress(Error):
                await self._roster.beat(is_last=True)
        await self._loops.close()
        await self._cleanups.close(_DRAIN_S)
        if self._engine:
            await self._engine.close()
        await self.blobs.tasks.close(_DRAIN_S)
        with suppress(Error):
            await self.blobs.drop_spares()
