"""Sends a command to the worker that owns its session, and to another if that one falls silent."""

import asyncio
import secrets
import time
from contextlib import suppress

import msgspec
import numpy as np

from gradwire.errors import Error, NoRoom, NotFound, Unavailable
from gradwire_workers.commands import verbs
from gradwire_workers.commands.messages import Command, Reply
from gradwire_workers.dispatch import large_replies, mailbox
from gradwire_workers.dispatch.mailbox import RESEND_S, Answer, Order
from gradwire_workers.dispatch.roster import Roster
from gradwire_workers.redis import keys
from gradwire_workers.redis.link import Link
from gradwire_workers.redis.script import Script
from gradwire_workers.runtime.tasks import Tasks
from gradwire_workers.store import journal
from gradwire_workers.store.blobs.payload import Payload
from gradwire_workers.store.journal import Unstaged, Withdrawn

_TRUST_OWNER_S = 1.0
_PATIENCE_S = 600.0
_MOST_UPLOADS = 3
_MOST_LOST_REPLIES = 4

# ARGV: the worker to take a session with no fit owner, this process, ticket, attempt, then the fit workers.
# Writing the ticket withdraws every earlier attempt, so a worker that wakes from a pause cannot commit one.
_ROUTE = Script(
    f"""
    local head = redis.call('HMGET', HEAD, 'id', 'owner')
    local owner, placed = ARGV[1], 1
    for i = 5, #ARGV do
      if ARGV[i] == head[2] then owner, placed = ARGV[i], 0 end
    end
    if head[1] and owner ~= head[2] then redis.call('HSET', HEAD, 'owner', owner) end
    redis.set_repl(redis.REPL_NONE)
    if ARGV[3] ~= '' and owner ~= ARGV[2] then
      redis.call('SET', TICKET .. ARGV[3], ARGV[4], 'EX', {mailbox.MAIL_TTL_S})
    else
      redis.call('DEL', TICKET .. ARGV[3])
    end
    return {{owner, head[1] or '', placed}}""",
    when_full=True,
)

_CANCEL_TICKET = Script(
    """
    redis.set_repl(redis.REPL_NONE)
    if redis.call('GET', TICKET .. ARGV[1]) == ARGV[2] then redis.call('DEL', TICKET .. ARGV[1]) end""",
    when_full=True,
)


class Router:
    def __init__(self, link: Link, process_id: str, roster: Roster, tasks: Tasks) -> None:
        self._link = link
        self._id = process_id
        self._roster = roster
        self._tasks = tasks
        self._waiting: dict[str, asyncio.Future[Answer]] = {}
        self._own: set[str] = set()  # Sessions lately routed to this process, which need no lookup.
        self._own_until = 0.0

    async def submit(self, command: Command, payload: Payload | None = None) -> Reply:
        now = time.monotonic()
        if now > self._own_until:
            self._own = set()
            self._own_until = now + _TRUST_OWNER_S
        roster = self._roster
        name = command.session
        try:
            if roster.engine and (roster.alone or name in self._own):
                try:
                    return await roster.engine.submit(command, payload)
                except Unstaged:
                    if payload:
                        await payload.upload_again()
                except NoRoom as error:
                    if not self._fits_another(error, 0):
                        raise
                    self._own.discard(name)
            return await self._dispatch(command, payload, now + _PATIENCE_S)
        except NoRoom as error:
            # 507 says that nothing changed, which would mislead whoever is repeating a write that applied.
            if verbs.writes(command) and await journal.has_applied(self._link, command):
                raise Unavailable(f"the write applied, but its reply found no room: {error.detail}") from None
            raise

    def deliver(self, answer: Answer) -> None:
        future = self._waiting.pop(answer.attempt, None)
        if future and not future.done():
            future.set_result(answer)

    async def _dispatch(self, command: Command, payload: Payload | None, give_up: float) -> Reply:
        ticket = secrets.token_hex(8) if verbs.writes(command) else ""
        attempts = 0
        needed_bytes = 0
        lost_replies = 0
        while time.monotonic() < give_up:
            attempts += 1
            order = Order(self._id, secrets.token_hex(8), ticket, command, None)
            owner, session_id = await self._route(order, await self._roster.choices(needed_bytes))
            if ticket and command.session_id is None and not verbs.VERBS[command.verb].creates:
                # However long it is delayed, a write is for the session that had the name when it came.
                command = msgspec.structs.replace(command, session_id=session_id)
                order.command = command
            try:
                engine = self._roster.engine
                if engine and owner == self._id:
                    self._own.add(command.session)
                    return await engine.submit(command, payload)
                return await self._remotely(owner, order, payload, give_up)
            except Withdrawn:
                await asyncio.sleep(min(0.01 * attempts, RESEND_S))
            except large_replies.ReplyLost:
                lost_replies += 1
                if lost_replies == _MOST_LOST_REPLIES:
                    raise
            except Unstaged:
                # A failover lost the chunks, or a snapshot freed them after an attempt that did commit.
                if payload is None or payload.uploads == _MOST_UPLOADS:
                    raise
                await payload.upload_again()
            except NoRoom as error:
                if not self._fits_another(error, needed_bytes):
                    raise
                needed_bytes = error.extra["needed_bytes"]
            except NotFound:
                if command.verb == "delete" and attempts > 1 and command.session_id:
                    return Reply(204, {})  # the attempt whose answer was lost has deleted it
                raise
        raise Unavailable("no worker answered in time")

    def _fits_another(self, refusal: NoRoom, tried_bytes: int) -> bool:
        needed_bytes = refusal.extra.get("needed_bytes", 0)
        return needed_bytes > tried_bytes and bool(self._roster.fit(needed_bytes))

    async def _route(self, order: Order, choices: list[str]) -> tuple[str, str]:
        """The session's id, and its worker: the first of `choices` unless another of them has it.

        It also writes, or renews, the order's ticket.
        """
        prefix = keys.session(order.command.session)
        call = _ROUTE(prefix, choices[0], self._id, order.ticket, order.attempt, *choices)
        ((owner, session_id, placed),) = await self._link.send(prefix, call)
        if placed and (session_id or verbs.VERBS[order.command.verb].creates):
            self._roster.note_placement(owner.decode())
        return owner.decode(), session_id.decode()

    async def _remotely(self, owner: str, order: Order, payload: Payload | None, give_up: float) -> Reply:
        waiting: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        self._waiting[order.attempt] = waiting
        answer = None
        sent = 0
        try:
            order.blob = await payload.stage() if payload else None
            while not waiting.done():
                if sent and (await self._moved(owner, order) or time.monotonic() > give_up):
                    break
                await mailbox.send(self._link, owner, order)
                sent += 1
                await asyncio.wait([waiting], timeout=RESEND_S)
            if not waiting.done():
                raise Withdrawn("the session has another worker now")
            answer = waiting.result()
        finally:
            self._waiting.pop(order.attempt, None)
            # A commit takes its ticket with it, unless a resend wrote it again.
            if order.ticket and (answer is None or sent > 1 or not answer.committed):
                self._tasks.start(self._cancel_ticket(order))
        if answer.status >= 400:
            raise Error.from_problem(answer.fields)
        if payload and answer.committed:
            payload.is_adopted = True
        elif payload and not answer.fields.get("replayed"):
            payload.offers -= 1  # This attempt is over, and logged another body or none.
        body = None if answer.body is None else np.frombuffer(answer.body, np.uint8)
        if answer.large_body_bytes:
            body = await large_replies.receive(
                self._link, self._id, owner, answer, lambda: owner in self._roster.workers
            )
        return Reply(answer.status, answer.fields, body, answer.head, answer.session_id)

    async def _moved(self, owner: str, order: Order) -> bool:
        # A worker that is draining takes no new order, but may finish this one.
        choices = [owner, *self._roster.fit(0)]
        return owner not in self._roster.workers or (await self._route(order, choices))[0] != owner

    async def _cancel_ticket(self, order: Order) -> None:
        prefix = keys.session(order.command.session)
        with suppress(Unavailable):  # it expires anyway
            await self._link.send(prefix, _CANCEL_TICKET(prefix, order.ticket, order.attempt))
