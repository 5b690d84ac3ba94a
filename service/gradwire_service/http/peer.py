"""The client at the other end of a request: what the service needs of it beyond plain ASGI."""

from collections.abc import Callable
from typing import Protocol

from starlette.types import Message, Receive, Send

from gradwire.errors import Unreadable
from gradwire_service.http.budget import Hold

Progress = Callable[[int], None]  # It is told how many bytes of a body are in place.

PEER_KEY = "gradwire.peer"  # A server that has a faster peer than `AsgiPeer` puts it in the scope here.


class Peer(Protocol):
    hold: Hold  # What the running request holds of the memory budget.

    @property
    def more_body(self) -> bool:
        """Whether some of the request's body has yet to arrive."""

    def is_closing(self) -> bool: ...

    async def read_into(self, receive: Receive, body: memoryview, report: Progress) -> None:
        """Reads a body of known length into place. It raises `Unreadable` unless all of it comes."""

    async def send(self, send: Send, message: Message, join: bool = False) -> None:
        """Sends a message, whose body may be any buffer. With `join`, a head may wait for its body."""

    def drop(self) -> None:
        """Gives up on a client that has gone."""


async def next_piece(receive: Receive) -> tuple[bytes, bool]:
    """The next piece of a body, and whether more follow."""
    message = await receive()
    if message["type"] != "http.request":
        raise Unreadable("the connection closed before the body was whole")
    return message.get("body", b""), message.get("more_body", False)


def wrong_length() -> Unreadable:
    return Unreadable("the body is shorter or longer than its Content-Length")


class AsgiPeer:
    """For any ASGI server. It copies each body once more, and leaves slow clients to that server."""

    def __init__(self, hold: Hold) -> None:
        self.hold = hold
        self.more_body = True

    def is_closing(self) -> bool:
        return False

    async def read_into(self, receive: Receive, body: memoryview, report: Progress) -> None:
        filled = 0
        while self.more_body:
            piece, self.more_body = await next_piece(receive)
            if filled + len(piece) > len(body):
                raise wrong_length()
            body[filled : filled + len(piece)] = piece
            filled += len(piece)
            report(filled)
        if filled != len(body):  # The rest of the buffer may hold someone else's bytes.
            raise wrong_length()

    async def send(self, send: Send, message: Message, join: bool = False) -> None:
        await send({**message, "body": bytes(message["body"])} if "body" in message else message)

    def drop(self) -> None:
        pass
