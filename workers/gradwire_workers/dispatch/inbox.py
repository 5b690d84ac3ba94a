"""A worker's side of the Streams: runs each order once, and mails the answer."""

import logging
import time
from collections import OrderedDict

from gradwire.errors import Error, NoRoom, Unavailable
from gradwire_workers.dispatch import mailbox
from gradwire_workers.dispatch.mailbox import Answer, Order
from gradwire_workers.engine.engine import Engine
from gradwire_workers.store import blobs
from gradwire_workers.store.blobs import Payload
from gradwire_workers.store.journal import Ticket, Withdrawn
from gradwire_workers.store.link import Link
from gradwire_workers.tasks import Tasks

_log = logging.getLogger("gradwire.inbox")


class Inbox:
    def __init__(self, link: Link, engine: Engine) -> None:
        self.tasks = Tasks()
        self.open = True
        self._link, self._engine = link, engine
        self._running: set[str] = set()
        self._finished: OrderedDict[str, float] = OrderedDict()

    def deliver(self, order: Order) -> None:
        while self._finished and next(iter(self._finished.values())) < time.monotonic() - mailbox.MAIL_TTL_S:
            self._finished.popitem(last=False)
        if order.attempt in self._running:
            return
        if order.attempt in self._finished or not self.open:
            # Running it again could apply a write whose refusal is still on its way; a new attempt cannot.
            lost = _refusal(order, Withdrawn("this attempt is over"))
            self.tasks.start(mailbox.send(self._link, order.sender, lost))
        else:
            self._running.add(order.attempt)
            self.tasks.start(self._run(order))

    async def _run(self, order: Order) -> None:
        try:
            try:
                answer = await self._answer(order)
            except Error as error:
                answer = _refusal(order, error)
            except Exception:
                _log.exception("a command failed", extra={"session": order.command.session})
                answer = _refusal(order, Error("the worker failed on this request; its log has the cause"))
            await mailbox.send(self._link, order.sender, answer)
        finally:
            self._running.discard(order.attempt)
            self._finished[order.attempt] = time.monotonic()

    async def _answer(self, order: Order) -> Answer:
        name = order.command.session
        try:
            payload = await Payload.fetch(self._link, name, order.blob) if order.blob else None
        except blobs.Unreadable:
            raise Unavailable("part of the upload was lost in Redis; send the request again") from None
        ticket = Ticket(order.ticket, order.attempt) if order.ticket else None
        reply = await self._engine.submit(order.command, payload, ticket)
        answer = Answer(order.attempt, name, reply.status, reply.fields, reply.head)
        answer.committed = bool(payload and payload.is_adopted)
        if reply.body is not None:
            staged = Payload(self._link, name, reply.body)
            try:
                answer.blob = await staged.stage()
            except Error as error:
                self.tasks.start(staged.discard())
                if ticket and isinstance(
                    error, NoRoom
                ):  # the write stands, so this must not read as a refusal
                    raise Unavailable(
                        f"the write applied, but its reply found no room: {error.detail}"
                    ) from None
                raise
        return answer


def _refusal(order: Order, error: Error) -> Answer:
    return Answer(order.attempt, order.command.session, error.status, error.to_problem())
