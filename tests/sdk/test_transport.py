"""Replies as proxies and gateways send them."""

import asyncio
import socket
import threading
import time
from contextlib import contextmanager, suppress

import pytest

import gradwire


def reply(version):
    body = b'{"version": %d}' % version
    return b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%s" % (
        len(body),
        body,
    )


@contextmanager
def answering(*replies):
    """Answers each request with the next reply, in the pieces that `|` marks."""
    waiting = list(replies)

    def serve():
        with suppress(OSError):
            while waiting:
                with listener.accept()[0] as peer:
                    while waiting and peer.recv(1 << 16):
                        for piece in waiting.pop(0).split(b"|"):
                            peer.sendall(piece)
                            time.sleep(0.02)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"


@pytest.fixture(params=["blocking", "async"])
def two_versions(request):
    def blocking(url):
        with gradwire.Client(url, retry_s=0) as client:
            return [client.session("s").status()["version"] for _ in range(2)]

    async def awaiting(url):
        async with gradwire.AsyncClient(url, retry_s=0) as client:
            return [(await client.session("s").status())["version"] for _ in range(2)]

    return blocking if request.param == "blocking" else lambda url: asyncio.run(awaiting(url))


@pytest.mark.parametrize(
    "first",
    [
        b"HTTP/1.1 100 Continue\r\n\r\n" + reply(1),
        b"HTTP/1.1 103 Early Hints\r\nLink: </x>\r\n\r\n|" + reply(1),
        b"HTTP/1.1 102 Processing\r\n\r\n|HTTP/1.1 102 Processing\r\nContent-Type: text/html\r\n\r\n|"
        + reply(1),
        reply(1) + reply(7),
    ],
    ids=["continue", "early hints", "processing", "one too many"],
)
def test_each_call_gets_its_own_answer(two_versions, first):
    with answering(first, reply(2)) as url:
        assert two_versions(url) == [1, 2]
