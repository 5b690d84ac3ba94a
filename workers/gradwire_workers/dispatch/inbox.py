"""A worker's side of the Streams: runs each order once, and mails the answer."""

import logging
import time
from collections import OrderedDict

from gradwire.dtypes import Tensor
from gradwire.errors import Error, NoRoom
from gradwire_workers.dispatch import mailbox
from gradwire_workers.dispatch.large_replies import LargeReply
from gradwire_workers.dispatch.mailbox import Answer, Order, Pull
from gradwire_workers.engine.engine import Engine
from gradwire_workers.runtime.tasks import Tasks
from gradwire_workers.store.blobs.base import Unreadable
from gradwire_workers.store.blobs.payload import Payload
from gradwire_workers.store.blobs.stores import Blobs
from gradwire_workers.store.journal import Ticket, Unstaged, Withdrawn

_log = logging.getLogger("gradwire.inbox")

# Mail passes through Lua, which hashes every byte; past this size, Pub/Sub's extra trips cost less.
_MAILED_BYTES = 128 << 10


class Inbox:
    def __init__(self, blobs: Blobs, engine: Engine) -> None:
        self._blobs = blobs
        self.tasks = Tasks()
        self.open = True
        self._link = blobs.link
        self._engine = engine
        self._running: dict[str, LargeReply | None] = {}
        self._finished: OrderedDict[str, float] = OrderedDict()

    def deliver(self, mail: Order | Pull) -> None:
        if isinstance(mail, Pull):
            if large_reply := self._running.get(mail.attempt):
                large_reply.pull(mail)
        elif mail.attempt in self._finished or not (self.open or mail.attempt in self._running):
            # The sender must make a new attempt. If this one ran again, it could apply a write whose
            # refusal is still on its way.
            lost = _refusal(mail, Withdrawn("this attempt is over"))
            self.tasks.start(mailbox.send(self._link, mail.sender, lost))
        elif mail.attempt not in self._running:
            self._running[mail.attempt] = None
            self.tasks.start(self._run(mail))

    def forget_old(self) -> None:
        while self._finished and next(iter(self._finished.values())) < time.monotonic() - mailbox.MAIL_TTL_S:
            self._finished.popitem(last=False)

    async def _run(self, order: Order) -> None:
        body = None
        try:
            try:
                answer, body = await self._answer(order)
            except Error as error:
                answer = _refusal(order, error)
            except Exception:
                _log.exception("a command failed", extra={"session": order.command.session})
                answer = _refusal(order, Error("the worker failed on this request; its log has the cause"))
            if body is not None and body.size > _MAILED_BYTES:
                answer.large_body_bytes = body.size
                large_reply = LargeReply(body)
                self._running[order.attempt] = large_reply
                await large_reply.send(self._link, order.sender, answer)
            else:
                answer.body = None if body is None else body.tobytes()
                await mailbox.send(self._link, order.sender, answer)
        finally:
            del self._running[order.attempt]
            self._finished[order.attempt] = time.monotonic()

    async def _answer(self, order: Order) -> tuple[Answer, Tensor | None]:
        name = order.command.session
        payload = None
        try:
            if order.blob:
                data = await self._blobs.load(name, order.blob)
                payload = Payload(self._blobs, name, data, stored_as=order.blob)
        except Unreadable:
            raise Unstaged from None
        except MemoryError:
            raise NoRoom("the worker has no memory for this request") from None
        ticket = Ticket(order.ticket, order.attempt) if order.ticket else None
        reply = await self._engine.submit(order.command, payload, ticket)
        committed = bool(payload and payload.is_adopted)
        answer = Answer(order.attempt, reply.status, reply.fields, reply.head, reply.session_id, committed)
        return answer, reply.body


def _refusal(order: Order, error: Error) -> Answer:
    return Answer(order.attempt, error.status, error.to_problem())
