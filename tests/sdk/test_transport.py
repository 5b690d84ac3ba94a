"""Replies as proxies and gateways send them."""

import asyncio
import gzip
import socket
import threading
import time
from contextlib import contextmanager, suppress

import numpy as np
import pytest

import gradwire
from gradwire import codec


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


def answer(body, *headers, status=b"200 OK", sized=True):
    length = [b"Content-Length: %d" % len(body)] if sized else []
    return b"\r\n".join([b"HTTP/1.1 " + status, *headers, *length, b"", body])


ONE = b'{"version": 1}'
PROBLEM = b"Content-Type: Application/Problem+JSON; charset=utf-8"
ANSWERS = {
    "ends with the connection": (answer(b'{"vers|ion": 1}', b"Connection: close", sized=False), 1),
    "HTTP/1.0": (b"HTTP/1.0 200 OK\r\n\r\n" + ONE, 1),
    "chunked": (answer(b"e\r\n" + ONE + b"|\r\n0\r\n\r\n", b"Transfer-Encoding: chunked", sized=False), 1),
    "gzip": (answer(gzip.compress(ONE, mtime=0), b"Content-Encoding: gzip"), 1),
    "broken gzip": (answer(ONE, b"Content-Encoding: gzip"), gradwire.Unavailable),
    "cut short": (answer(ONE)[:-3], gradwire.Unavailable),
    "cut short in chunks": (
        answer(b"e\r\n" + ONE, b"Transfer-Encoding: chunked", sized=False),
        gradwire.Unavailable,
    ),
    "our problem": (
        answer(b'{"code": "stale", "detail": ""}', PROBLEM, status=b"409 Conflict"),
        gradwire.Stale,
    ),
    "a gateway's problem": (
        answer(b'{"title": "x"}', PROBLEM, status=b"502 Bad Gateway"),
        gradwire.Unavailable,
    ),
    "a gateway's list": (answer(b"[]", PROBLEM, status=b"403 Forbidden"), gradwire.Forbidden),
    "a gateway's 404": (answer(b"<html>", status=b"404 Not Found"), gradwire.Error),
    "a login page": (answer(b"<html>", b"Content-Type: text/html"), gradwire.Error),
}


@pytest.mark.parametrize("through_httpx", [False, True])
@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(("given", "wanted"), ANSWERS.values(), ids=ANSWERS)
def test_both_transports_read_an_answer_alike(given, wanted, is_async, through_httpx):
    async def outcome(url):
        client = (gradwire.AsyncClient if is_async else gradwire.Client)(url, retry_s=0)
        client._io._is_direct = not through_httpx
        try:
            status = client.session("s").status()
            return (await status if is_async else status)["version"]
        except gradwire.Error as error:
            return type(error)
        finally:
            await client.close() if is_async else client.close()

    with answering(given) as url:
        assert asyncio.run(outcome(url)) == wanted


def test_tensors_come_through_a_gateway_that_compresses_and_adds_a_charset(tmp_path):
    body = codec.pack({"version": 1}, {"w": np.ones(2)}).tobytes()
    kind = f"Content-Type: {codec.MEDIA_TYPE}; charset=binary".encode()
    given = answer(gzip.compress(body, mtime=0), kind, b"Content-Encoding: gzip", b"Connection: close")
    assert b"|" not in given
    with answering(given) as url, gradwire.Client(url) as client:
        assert client.session("s").step({"w": [1, 1]})["w"].tolist() == [1, 1]
    with answering(given) as url, gradwire.Client(url) as client:
        client.session("s").save(tmp_path / "file")
    assert (tmp_path / "file").read_bytes() == body


def test_a_proxy_may_be_given_with_no_scheme(monkeypatch):
    with answering(reply(1)) as proxy:
        monkeypatch.setenv("http_proxy", proxy.removeprefix("http://"))
        monkeypatch.setenv("no_proxy", "")
        with gradwire.Client("http://gradwire.invalid", retry_s=0) as client:
            assert client.session("s").status()["version"] == 1
