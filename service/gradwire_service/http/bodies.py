"""Receives a request's body, in either format, as one safetensors buffer."""

import asyncio
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from gradwire import buffers, codec
from gradwire.dtypes import Tensor
from gradwire.errors import TooLarge, UnsupportedMediaType
from gradwire_service.http.peer import next_piece
from gradwire_service.http.request import HttpRequest
from gradwire_service.json import reader, tensors
from gradwire_service.limits import SMALL_BYTES, Limits
from gradwire_workers.contract import Payload
from gradwire_workers.runtime.schema import quoted

BINARY_TYPES = (codec.MEDIA_TYPE, "application/octet-stream")
# curl's and fetch's defaults are JSON too.
_JSON_TYPES = ("", "application/json", "application/x-www-form-urlencoded", "text/plain", "text/json")
_ON_THE_LOOP_BYTES = 1 << 18
_BYTES_A_NUMBER = 16  # a double as it is parsed, and again in the finished buffer

# Threads of their own, so that a queue of large JSON bodies delays no other work that needs one.
_parsers = ThreadPoolExecutor(2, "json")

Stage = Callable[[Tensor], Payload]


@dataclass(slots=True)
class Body:
    data: Tensor
    binary: bool
    flat: Collection[str] = ()


def _is_binary(request: HttpRequest) -> bool:
    kind = request.header(b"content-type").partition(";")[0].strip().lower()
    if request.header(b"content-encoding") not in ("", "identity"):
        raise UnsupportedMediaType("compressed bodies are not read; send it without Content-Encoding")
    if kind in BINARY_TYPES or kind in _JSON_TYPES or kind.endswith("+json"):
        return kind in BINARY_TYPES
    hint = "; with curl, use --data-binary @FILE instead of -F" if kind.startswith("multipart/") else ""
    raise UnsupportedMediaType(
        f"Content-Type is {quoted(kind)}; send application/json or {codec.MEDIA_TYPE}{hint}"
    )


async def receive(request: HttpRequest, tensor_fields: Collection[str], stage: Stage | None = None) -> Body:
    """`stage` is called with the final buffer, as early as it exists, so that staging overlaps the upload."""
    binary = _is_binary(request)
    declared = request.header(b"content-length")
    if declared:
        size = int(declared)
        await _make_room(request, size, binary, tensor_fields)
        data = buffers.allocate(size)
        report = stage(data).advance if stage and binary else lambda _: None
        await request.peer.read_into(request.receive, data.data, report)
    else:
        data = await _gather(request, binary, tensor_fields)
    # curl sends a model's file under its default type. Only safetensors starts so: JSON has no zero bytes.
    if binary or data[4:9].tobytes() == b"\0\0\0\0{":
        body = Body(data, True)
    elif data.size <= _ON_THE_LOOP_BYTES:
        body = _transcode(data, tensor_fields, request.context.config.limits)
    else:
        loop = asyncio.get_running_loop()
        context = request.context
        need = data.size + _BYTES_A_NUMBER * await loop.run_in_executor(_parsers, tensors.commas, data)
        if need > context.memory.limit:
            raise _too_large(f"reading this JSON takes {need} bytes", context.memory.limit, "--max-in-flight")
        await request.hold.take(need)
        body = await loop.run_in_executor(_parsers, _transcode, data, tensor_fields, context.config.limits)
    if stage and not (declared and binary):
        stage(body.data)
    return body


async def fields(request: HttpRequest) -> codec.Fields:
    """The body of a request that takes no tensors."""
    return codec.decode((await receive(request, ())).data)[0]


def _transcode(data: Tensor, tensor_fields: Collection[str], limits: Limits) -> Body:
    document = reader.read(data, tensor_fields, limits)
    return Body(codec.pack(document.fields, document.tensors), False, document.flat)


async def _gather(request: HttpRequest, binary: bool, tensor_fields: Collection[str]) -> Tensor:
    """A body of unknown length. Each piece is freed as it is copied into place."""
    pieces = [bytearray()]
    size = 0
    more = True
    while more:
        piece, more = await next_piece(request.receive)
        size += len(piece)
        await _make_room(request, size, binary, tensor_fields)
        if len(pieces[-1]) > SMALL_BYTES:
            pieces.append(bytearray())
        pieces[-1] += piece
    data = buffers.allocate(size)
    while pieces:
        last = pieces.pop()
        data.data[size - len(last) : size] = last
        size -= len(last)
        if pieces:
            await asyncio.sleep(0)
    return data


async def _make_room(request: HttpRequest, size: int, binary: bool, tensor_fields: Collection[str]) -> None:
    """Refuses a body of this size, or takes its share of the memory budget."""
    config = request.context.config
    if not tensor_fields:
        limit = config.limits.fields_bytes
        flag = "--max-fields"
    elif binary:
        limit = config.body_bytes
        flag = "--max-body"
    else:
        limit = config.limits.json_bytes
        flag = f"--max-json; larger ones go as {codec.MEDIA_TYPE}"
    if size > limit:
        raise _too_large(f"the body has {size} bytes or more", limit, flag)
    if size <= SMALL_BYTES:
        return
    if size > config.in_flight_bytes:
        raise _too_large(f"the body has {size} bytes or more", config.in_flight_bytes, "--max-in-flight")
    await request.hold.take(size if binary else 2 * size)


def _too_large(what: str, limit: int, flag: str) -> TooLarge:
    return TooLarge(f"{what}, past the limit of {limit} bytes ({flag})")
