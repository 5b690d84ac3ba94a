"""Sends a command to the worker that owns its session, and to another if that one falls silent."""

import asyncio
import secrets
import time
from contextlib import suppress

import msgspec

from gradwire.errors import Error, NotFound, Unavailable
from gradwire_workers.dispatch import mailbox
from gradwire_workers.dispatch.mailbox import Answer, Order
from gradwire_workers.dispatch.roster import Roster
from gradwire_workers.session import verbs
from gradwire_workers.session.command import Command, Reply
from gradwire_workers.store import blobs, keys
from gradwire_workers.store.blobs import Payload
from gradwire_workers.store.journal import Withdrawn
from gradwire_workers.store.link import Link
from gradwire_workers.store.script import Script
from gradwire_workers.tasks import Tasks

_RESEND_S = 0.5
_TRUST_OWNER_S = 1.0
_PATIENCE_S = 600.0

# ARGV: the worker to take a session with no live owner, this process, ticket, attempt, then the live workers.
# Writing the ticket withdraws every earlier attempt, so a worker that wakes from a pause cannot commit one.
_ROUTE = Script(
    f"""
    local head = redis.call('HMGET', HEAD, 'id', 'owner')
    local owner, placed = ARGV[1], 1
    for i = 5, #ARGV do
      if ARGV[i] == head[2] then owner, placed = ARGV[i], 0 end
    end
    if head[1] and placed == 1 then redis.call('HSET', HEAD, 'owner', owner) end
    redis.set_repl(redis.REPL_NONE)
    if ARGV[3] ~= '' and owner ~= ARGV[2] then
      redis.call('SET', TICKET .. ARGV[3], ARGV[4], 'EX', {mailbox.MAIL_TTL_S})
    else
      redis.call('DEL', TICKET .. ARGV[3])
    end
    return {{owner, head[1] or '', placed}}""",
    when_full=True,
)

_TEAR_UP = Script(
    """
    redis.set_repl(redis.REPL_NONE)
    if redis.call('GET', TICKET .. ARGV[1]) == ARGV[2] then redis.call('DEL', TICKET .. ARGV[1]) end""",
    when_full=True,
)


class Router:
    def __init__(self, link: Link, process_id: str, roster: Roster, tasks: Tasks) -> None:
        self._link, self._id, self._roster, self._tasks = link, process_id, roster, tasks
        self._waiting: dict[str, asyncio.Future[Answer]] = {}
        self._own: set[str] = set()
        self._own_until = 0.0

    async def submit(self, command: Command, payload: Payload | None = None) -> Reply:
        if (now := time.monotonic()) > self._own_until:
            self._own, self._own_until = set(), now + _TRUST_OWNER_S
        if (engine := self._roster.engine) and command.session in self._own:
            return await engine.submit(command, payload)
        ticket, attempts = secrets.token_hex(8) if verbs.writes(command) else "", 0
        while time.monotonic() < now + _PATIENCE_S:
            attempts += 1
            order = Order(self._id, secrets.token_hex(8), ticket, command, None)
            owner, session_id = await self._route(order)
            if ticket and command.session_id is None and not verbs.VERBS[command.verb].creates:
                # However long it is delayed, a write is for the session that had the name when it came.
                command = order.command = msgspec.structs.replace(command, session_id=session_id)
            try:
                if engine and owner == self._id:
                    self._own.add(command.session)
                    return await engine.submit(command, payload)
                return await self._remotely(owner, order, payload)
            except Withdrawn:
                await asyncio.sleep(min(0.01 * attempts, _RESEND_S))
            except NotFound:
                if command.verb == "delete" and attempts > 1 and command.session_id:
                    return Reply(204, {})  # the attempt whose answer was lost has deleted it
                raise
        raise Unavailable("no worker answered in time")

    def deliver(self, answer: Answer) -> None:
        future = self._waiting.pop(answer.attempt, None)
        if future and not future.done():
            future.set_result(answer)
        elif answer.blob:
            self._tasks.start(blobs.discard(self._link, keys.session(answer.session), answer.blob))

    async def _route(self, order: Order, fallback: str | None = None) -> tuple[str, str]:
        """The session's worker and id. It also writes, or renews, the order's ticket."""
        await self._roster.require_workers()
        roster, prefix = self._roster, keys.session(order.command.session)
        call = _ROUTE(
            prefix, fallback or roster.least_loaded(), self._id, order.ticket, order.attempt, *roster.workers
        )
        ((owner, session_id, placed),) = await self._link.read(prefix, call)
        if placed and not fallback:
            roster.note_placement(owner.decode())
        return owner.decode(), session_id.decode()

    async def _remotely(self, owner: str, order: Order, payload: Payload | None) -> Reply:
        name, prefix, answer = order.command.session, keys.session(order.command.session), None
        waiting = self._waiting[order.attempt] = asyncio.get_running_loop().create_future()
        give_up, sent = time.monotonic() + _PATIENCE_S, 0
        try:
            order.blob = await payload.stage() if payload else None
            while not waiting.done():
                if (sent and await self._moved(owner, order)) or time.monotonic() > give_up:
                    raise Withdrawn("the session has another worker now")
                await mailbox.send(self._link, owner, order)
                sent += 1
                await asyncio.wait([waiting], timeout=_RESEND_S)
            answer = waiting.result()
        finally:
            self._waiting.pop(order.attempt, None)
            # A commit takes its ticket with it, unless a resend wrote it again.
            if order.ticket and (answer is None or sent > 1 or not answer.committed):
                self._tasks.start(self._tear_up(prefix, order))
        if answer.status >= 400:
            raise Error.from_problem(answer.fields)
        if payload and answer.committed:
            payload.adopted()
        if answer.blob is None:
            return Reply(answer.status, answer.fields, None, answer.head)
        try:
            return Reply(
                answer.status, answer.fields, await blobs.load(self._link, name, answer.blob), answer.head
            )
        except blobs.Unreadable:
            raise Withdrawn("the reply was lost in Redis") from None
        finally:
            if answer.blob.chunks:
                self._tasks.start(blobs.discard(self._link, prefix, answer.blob))

    async def _moved(self, owner: str, order: Order) -> bool:
        return owner not in self._roster.workers or (await self._route(order, owner))[0] != owner

    async def _tear_up(self, prefix: str, order: Order) -> None:
        with suppress(Unavailable):  # it expires anyway
            await self._link.read(prefix, _TEAR_UP(prefix, order.ticket, order.attempt))
