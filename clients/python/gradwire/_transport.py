"""httpx transports for plain HTTP that send from the caller's memory and read into one buffer.

httpx's own copy each byte several times, which costs more than the optimizer step does.
"""

import asyncio
import os
import socket
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import httptools
import httpx

from gradwire import buffers

_PIECE_BYTES = 1 << 20
_JOIN_BYTES = 1 << 16
_IDLE_CONNECTIONS = 256


class Pieces(httpx.SyncByteStream, httpx.AsyncByteStream):
    """A body that can be sent again, in pieces that are neither tiny nor huge."""

    def __init__(self, parts: Iterable[memoryview | bytes]) -> None:
        self.parts = parts

    def __iter__(self) -> Iterator[Any]:
        small = bytearray()
        for part in self.parts:
            if len(part) < _JOIN_BYTES:
                small += part
                part = b""
            if small and (part or len(small) >= 4 * _JOIN_BYTES):
                yield small
                small = bytearray()
            for start in range(0, len(part), _PIECE_BYTES):
                yield part[start : start + _PIECE_BYTES]
        if small:
            yield small

    async def __aiter__(self) -> AsyncIterator[Any]:
        for piece in self:
            yield piece


class _Exchange:
    """One request and its reply, with no I/O."""

    def __init__(self, request: httpx.Request) -> None:
        self.request = request
        self.timeout_s: float = request.extensions["timeout"]["read"]
        self.done = self.reusable = False
        self._parser = httptools.HttpResponseParser(self)
        self._scratch = memoryview(bytearray(16384))
        self._headers: list[tuple[bytes, bytes]] = []
        self._length: int | None = None
        self._pieces: list[bytes] = []
        self._body: memoryview | None = None
        self._filled = 0

    def outgoing(self) -> Pieces:
        request = self.request
        lines = [b"%s %s HTTP/1.1" % (request.method.encode(), request.url.raw_path)]
        lines += map(b": ".join, request.headers.raw)
        assert isinstance(request.stream, Pieces)
        return Pieces(_chain(b"\r\n".join([*lines, b"", b""]), request.stream.parts))

    def space(self) -> memoryview:
        return self._scratch if self._body is None else self._body[self._filled :]

    def received(self, count: int) -> None:
        if not count:
            raise ConnectionResetError("the server closed the connection")
        if self._body is None:
            self._parser.feed_data(self._scratch[:count])
        else:
            self._filled += count
            self.done = self._filled == len(self._body)

    def response(self) -> httpx.Response:
        body = Pieces(self._pieces) if self._body is None else Pieces([self._body])
        status = self._parser.get_status_code()
        del self._parser  # it refers back to us, and a cycle would keep the body from being reused
        return httpx.Response(status, headers=self._headers, stream=body)

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers.append((name, value))
        if name.lower() == b"content-length":
            self._length = int(value)

    def on_headers_complete(self) -> None:
        self.reusable = self._parser.should_keep_alive()
        if self._length:
            self._body = buffers.allocate(self._length).data

    def on_body(self, piece: bytes) -> None:
        if self._body is None:
            self._pieces.append(piece)
        else:
            self._body[self._filled : self._filled + len(piece)] = piece
            self._filled += len(piece)

    def on_message_complete(self) -> None:
        self.done = True


def _chain(head: bytes, parts: Iterable[memoryview | bytes]) -> Iterator[memoryview | bytes]:
    yield head
    yield from parts


class _Pool:
    """Idle connections to one address."""

    def __init__(self, url: httpx.URL) -> None:
        self._address = (url.host, url.port or 80)
        self._idle: list[socket.socket] = []
        self._pid = os.getpid()

    def _reuse(self) -> socket.socket | None:
        if self._pid != os.getpid():  # after a fork, the parent still uses these
            self._pid = os.getpid()
            self.close()
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def _connect(self, exchange: _Exchange) -> socket.socket:
        try:
            connection = socket.create_connection(self._address, min(exchange.timeout_s, 10))
        except OSError as error:
            raise httpx.ConnectError(str(error)) from error
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return connection

    @contextmanager
    def _using(self, connection: socket.socket, exchange: _Exchange) -> Iterator[None]:
        try:
            yield
        except (OSError, httptools.HttpParserError) as error:
            self.close()  # the others have most likely died with it
            raise httpx.ReadError(str(error) or "timed out") from error
        finally:
            if exchange.done and exchange.reusable and len(self._idle) < _IDLE_CONNECTIONS:
                self._idle.append(connection)
            else:
                connection.close()

    def close(self) -> None:
        idle, self._idle = self._idle, []
        for connection in idle:
            connection.close()


class Transport(_Pool, httpx.BaseTransport):
    def handle_request(self, request: httpx.Request) -> httpx.Response:
        exchange = _Exchange(request)
        connection = self._reuse() or self._connect(exchange)
        with self._using(connection, exchange):
            if connection.gettimeout() != exchange.timeout_s:
                connection.settimeout(exchange.timeout_s)
            try:
                for piece in exchange.outgoing():
                    connection.sendall(piece)
            except ConnectionError:
                pass  # the server may have refused the body early, and said why
            while not exchange.done:
                exchange.received(connection.recv_into(exchange.space()))
        return exchange.response()


class AsyncTransport(_Pool, httpx.AsyncBaseTransport):
    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        loop, exchange = asyncio.get_running_loop(), _Exchange(request)
        connection = self._reuse()
        if connection is None:
            connection = await asyncio.to_thread(self._connect, exchange)
            connection.setblocking(False)
        with self._using(connection, exchange):
            async with asyncio.timeout(exchange.timeout_s) as limit:
                try:
                    for piece in exchange.outgoing():
                        await loop.sock_sendall(connection, piece)
                        _extend(limit, exchange.timeout_s)
                except ConnectionError:
                    pass  # as above
                while not exchange.done:
                    exchange.received(await loop.sock_recv_into(connection, exchange.space()))
                    _extend(limit, exchange.timeout_s)
        return exchange.response()

    async def aclose(self) -> None:
        self.close()


def _extend(limit: asyncio.Timeout, timeout_s: float) -> None:
    """The timeout bounds silence, not the transfer. Moving a timer is slow, so it moves in strides."""
    end = asyncio.get_running_loop().time() + timeout_s
    if end - (limit.when() or end) > timeout_s / 20:
        limit.reschedule(end)
