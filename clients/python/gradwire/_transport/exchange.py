"""HTTP/1.1 as bytes, which the blocking and the asyncio pool both move."""

from collections.abc import Iterator
from typing import Any

import httptools
import httpx

from gradwire._transport.messages import SMALL_REPLY_BYTES, Received, Request, pieces, room_for_body

FAILURES = (OSError, httptools.HttpParserError, httptools.HttpParserUpgrade)


class Exchange:
    """One request and its reply, with no I/O."""

    def __init__(self, request: Request) -> None:
        self.done = False
        self.reusable = False
        self._ends_with_connection = False
        self._status = 0
        self._request = request
        self._parser = httptools.HttpResponseParser(self)
        self._scratch = memoryview(bytearray(SMALL_REPLY_BYTES))
        self._headers: dict[bytes, bytes] = {}
        self._body: memoryview | bytearray = bytearray()  # A memoryview is read into past the parser.
        self._filled = 0

    def outgoing(self) -> Iterator[Any]:
        request = self._request
        headers = "\r\n".join(map(": ".join, request.headers))
        head = f"{request.method} {request.url.raw_path.decode()} HTTP/1.1\r\n{headers}\r\n\r\n"
        return pieces(request.parts, head.encode())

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
        del self._parser  # It refers back to this, and a cycle would keep the body from being reused.
        body = self._body
        if coding := self._headers.get(b"content-encoding"):
            decoded = httpx.Response(200, headers={b"content-encoding": coding}, content=bytes(body))
            body = bytearray(decoded.content)
        return Received(self._status, self._headers, body)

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
        else:
            self._body = room_for_body(self._headers, int(self._headers.get(b"content-length", 0)))

    def on_body(self, piece: bytes) -> None:
        if not self.done:
            self._body[self._filled : self._filled + len(piece)] = piece
            self._filled += len(piece)

    def on_message_complete(self) -> None:
        self.done = self._status != 0
