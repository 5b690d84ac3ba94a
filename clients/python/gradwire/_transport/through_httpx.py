"""Requests that httpx carries: downloads, and all that goes through a proxy."""

from collections.abc import AsyncIterator, Iterator
from contextlib import closing

import httpx

from gradwire._transport.messages import Parts, Received, Request, pieces, room_for_body


def send(transport: httpx.HTTPTransport, request: Request) -> Received:
    with closing(transport.handle_request(_converted(request))) as response:
        download = _Download(request, response)
        for piece in response.iter_bytes():
            download.add(piece)
        return download.result()


async def send_async(transport: httpx.AsyncHTTPTransport, request: Request) -> Received:
    response = await transport.handle_async_request(_converted(request))
    try:
        download = _Download(request, response)
        async for piece in response.aiter_bytes():
            download.add(piece)
        return download.result()
    finally:
        await response.aclose()


def _converted(request: Request) -> httpx.Request:
    return httpx.Request(
        request.method,
        request.url,
        headers=request.headers,
        stream=_Stream(request.parts),
        extensions={"timeout": httpx.Timeout(request.timeout_s).as_dict()},
    )


class _Stream(httpx.SyncByteStream, httpx.AsyncByteStream):
    def __init__(self, parts: Parts) -> None:
        self._parts = parts

    def __iter__(self) -> Iterator[bytes]:
        return pieces(self._parts)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for piece in self:
            yield piece


class _Download:
    """Gathers a reply that arrives in pieces, in one buffer or in the request's sink."""

    def __init__(self, request: Request, response: httpx.Response) -> None:
        self._status = response.status_code
        self._headers = {name.lower(): value for name, value in response.headers.raw}
        self._progress = request.progress
        self._sink = request.sink if self._status == 200 else None
        has_length = self._status != 204 and b"content-encoding" not in self._headers
        self._size = int(self._headers.get(b"content-length", 0)) if has_length else 0
        self._filled = 0
        self._body = room_for_body(self._headers, 0 if self._sink else self._size)
        if self._sink:  # An earlier attempt may have written some.
            self._sink.seek(0)
            self._sink.truncate()

    def add(self, piece: bytes) -> None:
        if self._sink:
            self._sink.write(piece)
        else:
            self._body[self._filled : self._filled + len(piece)] = piece
        self._filled += len(piece)
        if self._progress:
            self._progress(self._filled, self._size)

    def result(self) -> Received:
        return Received(self._status, self._headers, self._body)
