"""Gets a command to its session's worker: by a direct call, or over Redis Streams."""

from typing import Protocol

from gradwire_workers.commands.messages import Command, Reply
from gradwire_workers.store.blobs.payload import Payload


class Dispatcher(Protocol):
    """`Engine` is the direct kind, and `Router` the kind that reaches any worker."""

    async def submit(self, command: Command, payload: Payload | None = None) -> Reply: ...
