"""Every limit of the service. Each field is also a flag of `gradwire serve`, and so a variable."""

from dataclasses import dataclass
from typing import Annotated, Any

from gradwire_workers.runtime.flags import flag, size

# Bodies and replies up to this size are outside the byte budget: the limit on connections bounds them.
SMALL_BYTES = 1 << 16
HEAD_BYTES = 1 << 16  # a request's line and headers


def _limit(name: str, text: str, **options: Any) -> Any:
    return flag(name, text, rich_help_panel="Limits", **options)


def _bytes(name: str, text: str) -> Any:
    return _limit(name, text, parser=size, metavar="SIZE")


@dataclass(frozen=True)
class Limits:
    body_bytes: Annotated[
        int | None, _bytes("max-body", "A binary body. Default: 16GiB, or 1/4 of RAM if less.")
    ] = None
    json_bytes: Annotated[int, _bytes("max-json", "A JSON body.")] = 256 << 20
    fields_bytes: Annotated[int, _bytes("max-fields", "A JSON body apart from its tensors.")] = 4 << 20
    header_bytes: Annotated[int, _bytes("max-header", "A safetensors header.")] = 32 << 20
    tensors: Annotated[int, _limit("max-tensors", "Tensors in a session.", min=1)] = 100_000
    rank: Annotated[int, _limit("max-rank", "Dimensions of a tensor.", min=0, max=32)] = 32
    name_length: Annotated[int, _limit("max-name", "Characters in a tensor's name.", min=1)] = 1024
    in_flight_bytes: Annotated[
        int | None, _bytes("max-in-flight", "All bodies and replies on their way. Default: 1/3 of RAM.")
    ] = None
    polls: Annotated[int, _limit("max-polls", "Requests waiting for a new version.", min=1)] = 10_000
    connections: Annotated[int, _limit("max-connections", "Open connections.", min=1)] = 20_000
    queue_s: Annotated[float, _limit("max-queue-s", "The wait for room before a 429.", min=0)] = 2
    stall_s: Annotated[
        float, _limit("max-stall-s", "How far a transfer may fall behind --min-rate.", min=1)
    ] = 60
    rate_bytes: Annotated[int, _bytes("min-rate", "Bytes a second that a transfer must keep up.")] = 4096
