"""The SDK against servers that go away, hang, or are not gradwire."""

import asyncio
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import numpy as np
import pytest

import gradwire
from tests.support.processes import Server, eventually, free_port


@pytest.fixture(params=["blocking", "async"])
def step(request):
    def blocking(url, name, **options):
        with gradwire.Client(url, **options) as client:
            return client.session(name).step({"w": 1})

    async def awaiting(url, name, **options):
        async with gradwire.AsyncClient(url, **options) as client:
            return await client.session(name).step({"w": 1})

    return blocking if request.param == "blocking" else lambda *a, **k: asyncio.run(awaiting(*a, **k))


@contextmanager
def gateway(upstream, script):
    """Treats each request as the next word of `script` says, and yields its URL and the keys that it saw."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self):
            action, body = script[len(seen)], self.rfile.read(int(self.headers["Content-Length"]))
            seen.append((self.headers["Idempotency-Key"], self.headers["Idempotency-Sequence"]))
            if isinstance(action, int):
                return self.send_error(action)
            reply = httpx.post(
                upstream + self.path, content=body, headers=dict(self.headers), trust_env=False
            ).content
            sent = {
                "lose": b"",
                "cut": b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(reply), reply[:-3]),
                "chunk": b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n"
                + b"Content-Type: application/vnd.safetensors\r\n\r\n"
                + b"".join(b"%x\r\n%s\r\n" % (len(part), part) for part in (reply[:9], reply[9:], b"")),
            }
            self.wfile.write(sent[action])
            self.close_connection = True
            return None

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listening:
        threading.Thread(target=listening.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{listening.server_port}", seen
        finally:
            listening.shutdown()


def test_lost_replies_are_retried_under_one_key(server, client, name, step):
    client.create(name, optimizer={"name": "sgd", "lr": 1}, parameters={"w": 0})
    with gateway(server.url, [502, "lose", "cut", 429, "chunk"]) as (url, seen):
        stepped = step(url, name)
    assert (stepped["w"], stepped.version, stepped.replayed) == (-1, 1, True)
    assert (len(seen), len(set(seen))) == (5, 1)


def test_a_refusal_from_something_else_is_not_retried(server, step):
    with (
        gateway(server.url, [404]) as (url, seen),
        pytest.raises(gradwire.Error, match="404, and not as gradwire"),
    ):
        step(url, "any")
    assert len(seen) == 1


def test_a_silent_server_times_out(step):
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        pytest.raises(gradwire.Unavailable, match="timed out"),
    ):
        step(f"127.0.0.1:{silent.getsockname()[1]}", "any", timeout_s=0.1, retry_s=0.2)


def test_no_server_is_said_plainly(step):
    with pytest.raises(gradwire.Unavailable, match="is `gradwire serve` running"):
        step(f"http://127.0.0.1:{free_port()}", "any", retry_s=0.1)


def test_training_rides_out_a_killed_server(tmp_path):
    with Server(tmp_path) as server, server.client() as client, ThreadPoolExecutor(1) as thread:
        ones, versions, restarted = {"w": np.ones(50_000)}, [], threading.Event()
        session = client.create("run", optimizer={"name": "sgd", "lr": 1}, parameters=ones)

        def train():
            while not restarted.is_set():
                versions.append(session.step(ones).version)

        training = thread.submit(train)
        try:
            eventually(lambda: len(versions) > 20)
            server.kill()
            before = len(versions)
            server.start()
            eventually(lambda: len(versions) > before + 20 or training.done())
        finally:
            restarted.set()
        training.result()
        assert versions == list(range(1, len(versions) + 1))
        assert (session.parameters()["w"] == 1 - len(versions)).all()
