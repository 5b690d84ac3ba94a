"""What the service asks of a worker, and what it gets back."""

from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from gradwire.dtypes import Tensor

IfExists = Literal["error", "keep", "replace"]


class TensorLimits(msgspec.Struct, frozen=True):
    header_bytes: int = 32 << 20
    tensors: int = 100_000
    rank: int = 32
    name_length: int = 1024


class Command(msgspec.Struct, omit_defaults=True):
    """One request. Its body, always safetensors, travels beside it."""

    verb: str
    session: str
    key: str = ""
    sequence: int = 0
    fields: dict[str, Any] = {}  # given outside the body, as in the query
    label: str = ""
    version: int | str | None = None  # a read is of this kept version, or of the one with this label
    origin: str = ""  # the session that a fork's body was read from
    origin_version: int | str | None = None  # the kept version, or the label, that it was read at
    from_json: bool = False
    minimal: bool = False
    if_exists: IfExists = "error"
    session_id: str | None = None  # the command is only for the session with this id
    client: str | None = None  # a participant's token speaks only for this client
    weight: float | None = None  # the token's, which replaces the one in the request
    known_head: str = ""  # the caller holds the answer for this head already
    limits: TensorLimits = TensorLimits()


@dataclass(slots=True, weakref_slot=True)
class Reply:
    """`body` is the fields and the tensors as safetensors, if there are tensors. Nobody may change it."""

    status: int
    fields: dict[str, Any]
    body: Tensor | None = None
    head: str = ""
    session_id: str = ""  # Like `head`, it is set in the reply to a read.


UNCHANGED = 304  # The status of the reply to a read whose `known_head` is still the session's.
