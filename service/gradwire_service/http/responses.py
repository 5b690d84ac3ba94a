"""Sends replies and problems, in the format that the client asked for."""

import asyncio
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any

import orjson
from fastapi import Response
from starlette.types import Message, Receive, Scope, Send

from gradwire import codec
from gradwire.errors import Error
from gradwire_service.http.bodies import BINARY_TYPES
from gradwire_service.http.request import HttpRequest
from gradwire_service.json import writer
from gradwire_service.limits import SMALL_BYTES
from gradwire_workers.contract import Reply

JSON = "application/json"
PROBLEM = "application/problem+json"

_SLICE_BYTES = 1 << 20
_TLS_SLICE_BYTES = 1 << 17  # TLS shows progress only by whole slices, and a slow reader must not seem stalled


class BudgetedResponse(Response):
    """A response that keeps `size` bytes of `source` in memory until it is sent. Others may share them."""

    size: int
    source: object

    async def send_head(self, request: HttpRequest, send: Send, join: bool = False) -> None:
        if self.size > SMALL_BYTES and not request.hold.is_sharing:
            # It may overdraw the budget, since a write cannot be refused once it is made.
            request.hold.share(self.source, self.size, forced=True)
        head = {"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers}
        await request.peer.send(send, head, join)


def has_room(request: HttpRequest, response: Response) -> bool:
    """Whether the reply to a read fits the byte budget, in which it then counts."""
    if not isinstance(response, BudgetedResponse) or response.size <= SMALL_BYTES:
        return True
    return request.hold.share(response.source, response.size, forced=False)


def _piece(body: bytes | bytearray | memoryview, more: bool) -> Message:
    return {"type": "http.response.body", "body": body, "more_body": more}


class BufferResponse(BudgetedResponse):
    """A body that is sent from where it lies."""

    def __init__(self, status: int, media_type: str, data: bytes | memoryview, source: object = None) -> None:
        self.status_code = status
        self._data = data
        self.size = len(data)
        self.source = source or data
        self.raw_headers = [(b"content-type", media_type.encode()), (b"content-length", b"%d" % self.size)]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = HttpRequest.of(scope)
        if self.size <= SMALL_BYTES:
            await self.send_head(request, send, join=scope["method"] != "HEAD")
            await request.peer.send(send, _piece(self._data, more=False))
            return
        await self.send_head(request, send)
        # It goes in slices, since a server applies back-pressure only between sends.
        most = _TLS_SLICE_BYTES if scope["scheme"] == "https" else _SLICE_BYTES
        for start in range(0, self.size, most):
            await request.peer.send(send, _piece(memoryview(self._data)[start : start + most], more=True))
        await request.peer.send(send, _piece(b"", more=False))  # This waits until the rest has left.


class StreamedJsonResponse(BudgetedResponse):
    """JSON that is printed as the client takes it. Other requests run between its pieces."""

    def __init__(self, reply: Reply, size: int, write: Callable[[], Iterator[bytes | memoryview]]) -> None:
        self.status_code = reply.status
        self.source = reply
        self.size = size
        self._print = write
        self.raw_headers = [(b"content-type", JSON.encode())]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = HttpRequest.of(scope)
        text = bytearray()
        if scope["http_version"] == "1.0":
            # That version has no chunks, so the text is printed once just to learn its length.
            length = 0
            for piece in self._print():
                length += len(piece)
                await asyncio.sleep(0)
            self.raw_headers.append((b"content-length", b"%d" % length))
        await self.send_head(request, send)
        for piece in self._print():
            text += piece
            if len(text) > SMALL_BYTES:
                await request.peer.send(send, _piece(text, more=True))
                await asyncio.sleep(0)
                text = bytearray()
                if request.peer.is_closing():
                    request.peer.drop()
                    return
        await request.peer.send(send, _piece(text, more=False))


def json(fields: Mapping[str, Any], status: int = 200) -> Response:
    return BufferResponse(status, JSON, orjson.dumps(fields))


def problem(error: Error) -> Response:
    response = BufferResponse(error.status, PROBLEM, orjson.dumps(error.to_problem()))
    if error.status in (429, 503):
        response.raw_headers.append((b"retry-after", b"1"))
    if error.status == 401:
        response.raw_headers.append((b"www-authenticate", b"Bearer"))
    return response


def wants_binary(request: HttpRequest, otherwise: bool) -> bool:
    accept = request.header(b"accept")
    if accept == codec.MEDIA_TYPE:
        return True
    if accept in ("", "*/*"):
        return otherwise
    best = 0.0
    choice = otherwise
    for item in accept.lower().split(","):
        kind, _, quality = (part.strip() for part in item.partition(";"))
        digits = quality.removeprefix("q=")
        weight = float(digits) if digits.replace(".", "", 1).isdecimal() else 1.0
        if weight > best and (kind == JSON or kind in BINARY_TYPES):
            best = weight
            choice = kind != JSON
    return choice


def render(reply: Reply, binary: bool = False, flat: Collection[str] = ()) -> Response:
    """A reply with no tensors is always JSON."""
    if reply.status == 204:
        return Response(status_code=204)
    if reply.body is None:
        return json(reply.fields, reply.status)
    if binary:
        return BufferResponse(reply.status, codec.MEDIA_TYPE, reply.body.data, reply)
    write = partial(writer.write, reply.body, flat)
    if reply.body.size <= SMALL_BYTES:
        return BufferResponse(reply.status, JSON, b"".join(write()))
    return StreamedJsonResponse(reply, reply.body.size, write)
