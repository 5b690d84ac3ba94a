"""Receives a request's body, in either format, as one safetensors buffer."""

import asyncio
from collections.abc import AsyncIterator, Callable, Collection
from dataclasses import dataclass, field

from fastapi import Request

from gradwire import buffers, codec
from gradwire.dtypes import Tensor
from gradwire.errors import TooLarge, Unreadable, UnsupportedMediaType
from gradwire_service import json_reader
from gradwire_service.config import Limits
from gradwire_workers.contract import Payload
from gradwire_workers.schema import quoted

BINARY_TYPES = (codec.MEDIA_TYPE, "application/octet-stream")
# curl's and fetch's defaults are JSON too.
_JSON_TYPES = ("", "application/json", "application/x-www-form-urlencoded", "text/plain", "text/json")
_ON_THE_LOOP_BYTES = 1 << 18


@dataclass(slots=True)
class Body:
    data: Tensor
    binary: bool
    flat: set[str] = field(default_factory=set)


def is_binary(request: Request) -> bool:
    kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if request.headers.get("content-encoding", "identity") != "identity":
        raise UnsupportedMediaType("compressed bodies are not read; send it without Content-Encoding")
    if kind in BINARY_TYPES or kind in _JSON_TYPES or kind.endswith("+json"):
        return kind in BINARY_TYPES
    raise UnsupportedMediaType(f"Content-Type is {quoted(kind)}; send application/json or {codec.MEDIA_TYPE}")


async def receive(
    request: Request,
    limits: Limits,
    tensor_fields: Collection[str],
    stage: Callable[[Tensor], Payload] | None = None,
) -> Body:
    """`stage` is called with the final buffer, as early as it exists, so that staging overlaps the upload."""
    binary = is_binary(request)
    limit = limits.binary_body_bytes if binary else limits.json_body_bytes
    data, payload = await _collect(request, limit, stage if binary else None)
    # A model's file, sent with curl's default type. JSON cannot hold a zero byte, so this is no guess.
    if not binary and data[7:9].tobytes() == b"\0{":
        binary = True
    body = Body(data, binary)
    if not binary and data.size > _ON_THE_LOOP_BYTES:
        await asyncio.to_thread(_transcode, body, tensor_fields)
    elif not binary:
        _transcode(body, tensor_fields)
    if stage and payload is None:
        stage(body.data)
    return body


async def fields(request: Request) -> codec.Fields:
    """The body of a request that takes no tensors."""
    return codec.decode((await receive(request, request.scope["gradwire.config"].limits, ())).data)[0]


def _transcode(body: Body, tensor_fields: Collection[str]) -> None:
    document = json_reader.read(body.data, tensor_fields)
    body.data, body.flat = codec.pack(document.fields, document.tensors), document.flat


async def _collect(
    request: Request, limit: int, stage: Callable[[Tensor], Payload] | None
) -> tuple[Tensor, Payload | None]:
    declared = request.headers.get("content-length")
    if declared is None:
        whole = bytearray()
        async for piece in _pieces(request):
            _require_within(len(whole) + len(piece), limit)
            whole += piece
        data = buffers.allocate(len(whole))
        data.data[:] = whole
        return data, None
    _require_within(int(declared), limit)
    data, filled = buffers.allocate(int(declared)), 0
    payload, view = stage(data) if stage else None, data.data
    async for piece in _pieces(request):
        view[filled : filled + len(piece)] = piece
        filled += len(piece)
        if payload:
            payload.advance(filled)
    return data, payload


async def _pieces(request: Request) -> AsyncIterator[bytes]:
    while True:
        message = await request.receive()
        if message["type"] != "http.request":
            raise Unreadable("the connection closed before the body was whole")
        yield message["body"]
        if not message.get("more_body"):
            return


def _require_within(size: int, limit: int) -> None:
    if size > limit:
        raise TooLarge(f"the body has {size} bytes or more, and the limit for its format is {limit}")
