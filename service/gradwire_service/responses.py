"""Sends replies and problems, in the format that the client asked for."""

import asyncio
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import orjson
from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from gradwire import codec
from gradwire.errors import Error
from gradwire_service import json_writer
from gradwire_service.bodies import BINARY_TYPES
from gradwire_workers.contract import Reply

JSON = "application/json"
PROBLEM = "application/problem+json"

_SLICE_BYTES = 1 << 20
_ON_THE_LOOP_BYTES = 1 << 16


class Pieces(Response):
    """A body that is sent from where it lies. `owner` stays alive until then, for others to share."""

    def __init__(
        self, status: int, media_type: str, pieces: Sequence[bytes | memoryview], owner: object = None
    ) -> None:
        self.status_code, self._pieces, self._owner = status, pieces, owner
        self._size = sum(map(len, pieces))
        self.raw_headers = [(b"content-type", media_type.encode()), (b"content-length", b"%d" % self._size)]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        pieces, left = self._pieces, self._size
        if len(pieces) > 1 and left <= _SLICE_BYTES:
            pieces = [b"".join(pieces)]
        # In slices, because uvicorn applies back-pressure only between sends.
        for piece in pieces:
            for start in range(0, len(piece), _SLICE_BYTES):
                part = piece[start : start + _SLICE_BYTES]
                left -= len(part)
                await send({"type": "http.response.body", "body": part, "more_body": left > 0})


def json(fields: Mapping[str, Any], status: int = 200) -> Response:
    return Pieces(status, JSON, [orjson.dumps(fields)])


def problem(error: Error) -> Response:
    response = Pieces(error.status, PROBLEM, [orjson.dumps(error.to_problem())])
    if error.status in (429, 503):
        response.raw_headers.append((b"retry-after", b"1"))
    if error.status == 401:
        response.raw_headers.append((b"www-authenticate", b"Bearer"))
    return response


def wants_binary(request: Request, otherwise: bool) -> bool:
    accept = request.headers.get("accept", "")
    if accept == codec.MEDIA_TYPE:
        return True
    best, choice = 0.0, otherwise
    for item in accept.lower().split(","):
        kind, _, quality = (part.strip() for part in item.partition(";"))
        digits = quality.removeprefix("q=")
        weight = float(digits) if digits.replace(".", "", 1).isdecimal() else 1.0
        if weight > best and (kind == JSON or kind in BINARY_TYPES):
            best, choice = weight, kind != JSON
    return choice


async def render(reply: Reply, binary: bool, flat: Collection[str] = ()) -> Response:
    """A reply with no tensors is always JSON."""
    if reply.status == 204:
        return Response(status_code=204)
    if reply.body is None:
        return json(reply.fields, reply.status)
    if binary:
        return Pieces(reply.status, codec.MEDIA_TYPE, [reply.body.data], reply)
    if reply.body.size <= _ON_THE_LOOP_BYTES:
        return Pieces(reply.status, JSON, json_writer.write(reply.body, flat))
    if JSON not in reply.renderings:
        reply.renderings[JSON] = asyncio.ensure_future(asyncio.to_thread(json_writer.write, reply.body, flat))
    return Pieces(reply.status, JSON, await asyncio.shield(reply.renderings[JSON]), reply)
