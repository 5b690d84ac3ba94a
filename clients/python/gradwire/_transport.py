"""HTTP that sends from the caller's memory and reads into one buffer.

httpx carries proxies, downloads and asyncio's TLS. It copies each byte several times: more than a step costs.
"""

import asyncio
import os
import socket
import ssl
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import httptools
import httpx
import msgspec
import numpy as np

from gradwire import buffers
from gradwire.dtypes import Tensor
from gradwire.errors import Error

_PIECE_BYTES = 1 << 20
_JOIN_BYTES = 1 << 16
_IDLE_CONNECTIONS = 256
_FAILURES = (OSError, httptools.HttpParserError, httptools.HttpParserUpgrade)


@dataclass(slots=True)
class Request:
    """`parts` can be iterated again for each attempt. `timeout_s` bounds silence, not the transfer."""

    method: str
    url: httpx.URL
    headers: list[tuple[str, str]]
    parts: Iterable[memoryview | bytes]
    timeout_s: float

    def for_httpx(self) -> httpx.Request:
        timeouts = {"timeout": httpx.Timeout(self.timeout_s).as_dict()}
        stream = _Stream(self.parts)
        return httpx.Request(self.method, self.url, headers=self.headers, stream=stream, extensions=timeouts)


@dataclass(slots=True)
class Received:
    status: int
    headers: dict[bytes, bytes]  # by lower-case name
    body: Tensor

    def header(self, name: bytes) -> str:
        return self.headers.get(name, b"").decode("latin-1")

    @property
    def media_type(self) -> str:
        return self.header(b"content-type").partition(";")[0].strip().lower()

    def json(self) -> Any:
        try:
            return msgspec.json.decode(self.body.data)
        except msgspec.DecodeError:
            raise Error(f"the answer is not gradwire's: {self.excerpt()!r}") from None

    def excerpt(self) -> str:
        return self.body[:200].tobytes().decode(errors="replace")


def _pieces(parts: Iterable[memoryview | bytes], head: bytes = b"") -> Iterator[Any]:
    """`head` and the parts, in pieces that are neither tiny nor huge."""
    small = bytearray(head)
    for part in parts:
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


class _Stream(httpx.SyncByteStream, httpx.AsyncByteStream):
    def __init__(self, parts: Iterable[memoryview | bytes]) -> None:
        self._parts = parts

    def __iter__(self) -> Iterator[bytes]:
        return _pieces(self._parts)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for piece in self:
            yield piece


class _Exchange:
    """One request and its reply, with no I/O."""

    def __init__(self, request: Request) -> None:
        self.done = False
        self.reusable = False
        self._ends_with_connection = False
        self._status = 0
        self._request = request
        self._parser = httptools.HttpResponseParser(self)
        self._scratch = memoryview(bytearray(16384))
        self._headers: dict[bytes, bytes] = {}
        self._body: memoryview | bytearray = bytearray()  # the former if the length is known
        self._filled = 0

    def outgoing(self) -> Iterator[Any]:
        request = self._request
        headers = "\r\n".join(map(": ".join, request.headers))
        head = f"{request.method} {request.url.raw_path.decode()} HTTP/1.1\r\n{headers}\r\n\r\n"
        return _pieces(request.parts, head.encode())

    def space(self) -> memoryview:
        return self._body[self._filled :] if isinstance(self._body, memoryview) else self._scratch

    def received(self, count: int) -> None:
        if not count and self._ends_with_connection:
            self.done = True
        elif not count:
            raise ConnectionResetError("the server closed the connection")
        elif isinstance(self._body, memoryview):
            self._filled += count
            self.done = self._filled == len(self._body)
        else:
            self._parser.feed_data(self._scratch[:count])

    def result(self) -> Received:
        del self._parser  # it refers back to us, and a cycle would keep the body from being reused
        body: Any = self._body
        if coding := self._headers.get(b"content-encoding"):
            body = bytearray(
                httpx.Response(200, headers={b"content-encoding": coding}, content=bytes(body)).content
            )
        return Received(self._status, self._headers, np.frombuffer(body, np.uint8))

    def on_message_begin(self) -> None:
        if self.done:
            # What follows the reply would be taken for the next request's answer.
            self.reusable = False
        else:
            self._headers = {}  # Any so far were those of an interim reply, such as 103.

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.done:
            self._headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        if self.done or self._parser.get_status_code() < 200:
            return
        self._status = self._parser.get_status_code()
        self.reusable = self._parser.should_keep_alive()
        if self._status in (204, 304):  # These have no body, whatever their headers say.
            self.done = True
        elif not self._headers.keys() & {b"content-length", b"transfer-encoding"}:
            self._ends_with_connection = True
            self.reusable = False
        elif length := int(self._headers.get(b"content-length", 0)):
            self._body = buffers.allocate(length).data

    def on_body(self, piece: bytes) -> None:
        if not self.done:
            self._body[self._filled : self._filled + len(piece)] = piece
            self._filled += len(piece)

    def on_message_complete(self) -> None:
        self.done = self._status != 0


class Pool:
    """Connections to one address, for a blocking client or for an asyncio one without TLS."""

    def __init__(self, url: httpx.URL, tls: Callable[[], ssl.SSLContext]) -> None:
        self._tls = tls if url.scheme == "https" else None
        self._address = (url.raw_host.decode(), url.port or (443 if self._tls else 80))
        self._idle: list[socket.socket] = []
        self._pid = os.getpid()

    def send(self, request: Request) -> Received:
        exchange = _Exchange(request)
        connection = self._reuse() or self._connect(request)
        try:
            if connection.gettimeout() != request.timeout_s:
                connection.settimeout(request.timeout_s)
            # The server may have refused the body early, and said why.
            with suppress(ConnectionError, ssl.SSLEOFError, ssl.SSLZeroReturnError):
                for piece in exchange.outgoing():
                    connection.sendall(piece)
            while not exchange.done:
                exchange.received(connection.recv_into(exchange.space()))
        except _FAILURES as error:
            raise self._failure(error) from error
        finally:
            self._give_back(connection, exchange)
        return exchange.result()

    async def send_async(self, request: Request) -> Received:
        loop = asyncio.get_running_loop()
        exchange = _Exchange(request)
        connection = self._reuse()
        if connection is None:
            connection = await asyncio.to_thread(self._connect, request)
            connection.setblocking(False)
        try:
            async with asyncio.timeout(request.timeout_s) as limit:
                with suppress(ConnectionError):
                    for piece in exchange.outgoing():
                        await loop.sock_sendall(connection, piece)
                        _extend(limit, request.timeout_s)
                while not exchange.done:
                    exchange.received(await loop.sock_recv_into(connection, exchange.space()))
                    _extend(limit, request.timeout_s)
        except _FAILURES as error:
            raise self._failure(error) from error
        finally:
            self._give_back(connection, exchange)
        return exchange.result()

    def close(self) -> None:
        idle = self._idle
        self._idle = []
        for connection in idle:
            connection.close()

    def _reuse(self) -> socket.socket | None:
        if self._pid != os.getpid():  # after a fork, the parent still uses these
            self._pid = os.getpid()
            self.close()
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def _connect(self, request: Request) -> socket.socket:
        tls = self._tls() if self._tls else None
        try:
            connection = socket.create_connection(self._address, min(request.timeout_s, 10))
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return tls.wrap_socket(connection, server_hostname=self._address[0]) if tls else connection
        except OSError as error:
            raise httpx.ConnectError(str(error)) from error

    def _failure(self, error: Exception) -> httpx.TransportError:
        self.close()  # the others have most likely died with it
        return httpx.ReadError(str(error) or "timed out")

    def _give_back(self, connection: socket.socket, exchange: _Exchange) -> None:
        if exchange.done and exchange.reusable and len(self._idle) < _IDLE_CONNECTIONS:
            self._idle.append(connection)
        else:
            connection.close()


def _extend(limit: asyncio.Timeout, timeout_s: float) -> None:
    """Moving a timer is slow, so it moves in strides."""
    end = asyncio.get_running_loop().time() + timeout_s
    if end - (limit.when() or end) > timeout_s / 20:
        limit.reschedule(end)
