"""uvicorn's HTTP connection, with the bounds that it lacks: on headers, on slow peers and on their number.

It is also the fast `Peer`: it reads a body straight into place, which saves a seventh of a step at 1M
parameters. Only this file touches uvicorn's internals.

No request sets a timer. One sweep looks at all connections twice a second.
"""

import asyncio
from typing import Any

import httptools
import orjson
from starlette.types import Message, Receive, Send
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle

from gradwire.errors import Error, Overloaded, TooLarge, TooSlow, Unreadable
from gradwire_service.http.budget import Budget, Hold
from gradwire_service.http.peer import PEER_KEY, Progress, next_piece, wrong_length
from gradwire_service.http.responses import PROBLEM
from gradwire_service.limits import HEAD_BYTES, Limits

SWEEP_S = 0.5
_STALL_WHILE_WANTED_S = 3.0  # for a transfer that holds memory which others are waiting for
_MOST_PIPELINED = 64
_READ_BYTES = 1 << 20  # so that a piece is hashed while it is in the cache


class Connections:
    """All connections of a server."""

    def __init__(self, limits: Limits, memory: Budget) -> None:
        self.limits = limits
        self.memory = memory
        self.open: dict[UvicornPeer, None] = {}  # oldest first

    def protocol(self, **arguments: Any) -> UvicornPeer:
        return UvicornPeer(self, **arguments)

    def add(self, connection: UvicornPeer) -> None:
        if len(self.open) >= self.limits.connections:
            idle = next((other for other in self.open if other.is_idle), None)
            if idle is None:
                most = self.limits.connections
                connection.drop(
                    Overloaded(f"the server is at its limit of {most} connections (--max-connections)")
                )
                return
            idle.drop()
        self.open[connection] = None

    async def sweep(self) -> None:
        """Call it every `SWEEP_S`. Time is counted in sweeps, so a pause here is not held against peers."""
        wanted = self.memory.is_wanted
        for connection in [c for c in self.open if c.is_too_slow(wanted)]:
            connection.drop(
                TooSlow(
                    f"the request fell {connection.behind_s:.0f} s behind the least rate of "
                    f"{self.limits.rate_bytes} bytes a second (--min-rate, --max-stall-s)"
                )
            )


class _Joining:
    """A transport that sends its first write together with its second."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._first = b""
        self.close = transport.close
        self.is_closing = transport.is_closing

    def write(self, data: bytes) -> None:
        if self._first:
            self._transport.write(self._first + data)
        else:
            self._first = data


class _Filling(asyncio.BufferedProtocol):
    """Stands in for a connection while the rest of a body is read into place, which spares three copies."""

    def __init__(self, connection: UvicornPeer, body: memoryview, filled: int, report: Progress) -> None:
        self._connection = connection
        self._body = body
        self.filled = filled
        self._report = report

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._body[self.filled : self.filled + _READ_BYTES]

    def buffer_updated(self, nbytes: int) -> None:
        self.filled += nbytes
        self._connection.moved_bytes += nbytes
        self._report(self.filled)
        if self.filled == len(self._body):
            self._let_go()
            self._connection.end_filling()

    def connection_lost(self, exc: Exception | None) -> None:
        self._let_go()
        self._connection.connection_lost(exc)

    def pause_writing(self) -> None:
        self._connection.pause_writing()

    def resume_writing(self) -> None:
        self._connection.resume_writing()

    def _let_go(self) -> None:
        """Drops the body. The transport keeps this object alive, and would keep the body with it."""
        self._body = memoryview(b"")
        self._report = lambda _: None


class UvicornPeer(HttpToolsProtocol):
    """One connection, and the `Peer` of each request on it."""

    def __init__(self, group: Connections, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._group = group
        self.hold = Hold(group.memory)  # requests on one connection run in turn
        self.moved_bytes = 0  # read, or handed to the transport
        self.behind_s = 0.0
        self._swept_bytes = 0
        self._head_bytes = 0
        self._in_request = True
        self._running: RequestResponseCycle | None = None

    @property
    def is_idle(self) -> bool:
        return (not self.cycle or self.cycle.response_complete) and not self.transport.get_write_buffer_size()

    def is_too_slow(self, memory_is_wanted: bool) -> bool:
        limits = self._group.limits
        unsent = self.transport.get_write_buffer_size()
        moved = self.moved_bytes - unsent - self._swept_bytes
        self._swept_bytes = self.moved_bytes - unsent
        if not unsent and not (self._in_request and self._is_listening):
            self.behind_s = 0.0
            return False
        self.behind_s = max(0.0, self.behind_s + SWEEP_S - moved / max(1, limits.rate_bytes))
        pressed = memory_is_wanted and bool(self.hold) and self.behind_s > _STALL_WHILE_WANTED_S
        return pressed or self.behind_s > limits.stall_s

    @property
    def _is_listening(self) -> bool:
        return not self.flow.read_paused and not (self.cycle and self.cycle.waiting_for_100_continue)

    def drop(self, error: Error | None = None) -> None:
        """Closes, and says why if the peer is waiting for an answer that has not begun."""
        cycle = self._running
        self._group.open.pop(self, None)
        answered = False
        if cycle and cycle.response_started:
            answered = cycle.scope is self.scope or not cycle.response_complete
        if self.transport.get_write_buffer_size():
            self.transport.abort()
        elif not self.transport.is_closing():
            # An unused connection just closes, or its first request would take this for the answer.
            if error and not answered and (self.moved_bytes or not isinstance(error, TooSlow)):
                self.transport.write(_raw_error_response(error))
            self.transport.close()
        self._tell_the_request()

    @property
    def more_body(self) -> bool:
        return self.cycle.more_body

    def is_closing(self) -> bool:
        return self.transport.is_closing()

    async def send(self, send: Send, message: Message, join: bool = False) -> None:
        if join and self._running:  # A packet for the head alone would wake the client twice.
            self._running.transport = _Joining(self.transport)  # type: ignore[assignment]
        await send(message)
        self.moved_bytes += len(message.get("body", b""))

    async def read_into(self, receive: Receive, body: memoryview, report: Progress) -> None:
        piece, more = await next_piece(receive)
        body[: len(piece)] = piece
        report(len(piece))
        filled = len(piece)
        if more:
            filling = _Filling(self, body, filled, report)
            self.transport.set_protocol(filling)
            await next_piece(receive)  # An empty last piece comes once the body is full.
            filled = filling.filled
        if filled != len(body):  # The rest of the buffer may hold someone else's bytes.
            raise wrong_length()

    def end_filling(self) -> None:
        self.transport.set_protocol(self)
        self._restart_parser()  # the old one still waits for the bytes that passed it by
        self.on_message_complete()

    def _restart_parser(self) -> None:
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn does

    def _tell_the_request(self) -> None:
        """Tells the running request that its client has gone.

        uvicorn tells only the last request that was sent, and with pipelining that is another one.
        """
        if self._running and not self._running.response_complete:
            self._running.disconnected = True
            self._running.message_event.set()

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._running = cycle
        super()._start_asgi_task(cycle, app)

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._group.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._group.open.pop(self, None)
        super().connection_lost(exc)
        self._tell_the_request()

    def data_received(self, data: bytes | memoryview) -> None:
        self._unset_keepalive_if_required()
        self.moved_bytes += len(data)
        self._head_bytes += len(data)
        self._in_request = True
        try:
            while data:
                try:
                    self.parser.feed_data(data)
                    break
                except httptools.HttpParserUpgrade as upgrade:
                    data = self._decline_upgrade() + data[upgrade.args[0] :]
        except httptools.HttpParserError as error:
            self.drop(_explained(error))
        else:
            if self._head_bytes > HEAD_BYTES and self._in_request:
                self.drop(_long_head())

    def _decline_upgrade(self) -> bytes:
        """The request's head again, without its offer to upgrade, for a new parser to read.

        Java's client and `curl --http2` make that offer, and the parser would then skip their body.
        """
        version = self.parser.get_http_version().encode()
        lines = [b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, version)]
        lines += [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
        self._restart_parser()
        self._in_request = True
        return b"\r\n".join([*lines, b"", b""])

    def on_headers_complete(self) -> None:
        # `_head_bytes` counts whole reads, which may hold some of the body, so it is only an upper bound.
        if self._head_bytes > HEAD_BYTES:
            head_bytes = len(self.url) + sum(len(name) + len(value) for name, value in self.headers)
            if head_bytes > HEAD_BYTES:
                raise _long_head()
        if len(self.pipeline) >= _MOST_PIPELINED:
            raise Overloaded(f"at most {_MOST_PIPELINED} requests may be sent ahead of their answers")
        if self.parser.should_upgrade():
            if self.parser.get_method() == b"CONNECT":
                raise Unreadable("this server is not a proxy")
            return
        self._head_bytes = 0
        self.scope[PEER_KEY] = self  # type: ignore[literal-required]
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            self._in_request = False
            self._head_bytes = 0
            super().on_message_complete()


def _explained(error: httptools.HttpParserError) -> Error:
    """The parser wraps what a callback raises, be it ours or uvicorn's, in an error that says nothing."""
    cause = error.__context__ if isinstance(error, httptools.HttpParserCallbackError) else error
    if isinstance(cause, Error):
        return cause
    hint = "; percent-encode the address" if isinstance(cause, httptools.HttpParserInvalidURLError) else ""
    return Unreadable(f"the request is not valid HTTP: {cause}{hint}")


def _long_head() -> TooLarge:
    return TooLarge(f"the request's address and headers are past the limit of {HEAD_BYTES} bytes")


def _raw_error_response(error: Error) -> bytes:
    body = orjson.dumps(error.to_problem())
    headers = [
        b"content-type: %s" % PROBLEM.encode(),
        b"content-length: %d" % len(body),
        b"connection: close",
    ]
    if isinstance(error, Overloaded):
        headers.append(b"retry-after: 1")
    return STATUS_LINE[error.status] + b"\r\n".join([*headers, b"", body])
