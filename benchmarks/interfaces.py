"""A step through JSON, and from 256 sessions at once; and the time to a first step."""

import asyncio
import http.client
import re
import tempfile
import time

import msgspec
import orjson
import uvloop

from benchmarks import models
from benchmarks.timing import report, timed
from gradwire import codec
from tests.support.processes import Server

ADAM = {"name": "adam"}


def json_step(server, client):
    for size in ("1k", "100k", "1M"):
        gradients = {"w": models.tensors(size)["w"].astype(float)}
        client.create("json", optimizer=ADAM, parameters=gradients, if_exists="replace")
        body = orjson.dumps({"gradients": gradients}, option=orjson.OPT_SERIALIZE_NUMPY)
        connection = http.client.HTTPConnection("127.0.0.1", server.port)

        def post(body=body, connection=connection):
            connection.request("POST", "/v1/sessions/json/step", body)
            return connection.getresponse().read()

        reply = orjson.loads(post())
        libraries = [(orjson.loads, orjson.dumps), (msgspec.json.decode, msgspec.json.encode)]
        bare = [timed(lambda p=parse, d=dump, b=body, r=reply: (p(b), d(r)), 2) for parse, dump in libraries]
        fastest = min(bare, key=lambda timing: timing.mean_ms)
        report("JSON step", size, timed(post), fastest, "bare parse and print", 0.5 if size == "1M" else None)


class _Repeater(asyncio.Protocol):
    """Sends one request over and over, more cheaply than any real client could."""

    def __init__(self, request, answered):
        self.request, self.answered, self.received = request, answered, b""

    def connection_made(self, transport):
        self.transport = transport
        transport.write(self.request)

    def data_received(self, data):
        self.received += data
        head, blank, body = self.received.partition(b"\r\n\r\n")
        if blank and len(body) == int(re.search(rb"content-length: (\d+)", head)[1]):
            self.answered.append(head[9:12])
            self.received = b""
            self.transport.write(self.request)


async def _ms_a_request(port, requests, seconds=8):
    loop, answered = asyncio.get_running_loop(), []
    opened = [
        await loop.create_connection(lambda r=r: _Repeater(r, answered), "127.0.0.1", port) for r in requests
    ]
    await asyncio.sleep(2)
    before, start = len(answered), time.perf_counter()
    await asyncio.sleep(seconds)
    count, elapsed = len(answered) - before, time.perf_counter() - start
    for transport, _ in opened:
        transport.close()
    assert set(answered) == {b"200"}
    return 1e3 * elapsed / count


def many_sessions(server, client, count=256):
    gradients = models.tensors("1k")
    body, steps = b"".join(codec.encode({}, gradients)), []
    for number in range(count):
        client.create(f"many-{number}", optimizer=ADAM, parameters=gradients)
        head = f"POST /v1/sessions/many-{number}/step HTTP/1.1\r\nHost: localhost\r\n"
        steps.append(
            f"{head}Content-Type: {codec.MEDIA_TYPE}\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body
        )
    ours = uvloop.run(_ms_a_request(server.port, steps))
    empty = uvloop.run(
        _ms_a_request(server.port, [b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n"] * count)
    )
    report(f"{count} sessions at once, a step", "1k", ours, empty, "/healthz", 1 / 3)


def first_step():
    times = []
    for _ in range(5):
        start = time.perf_counter()
        with tempfile.TemporaryDirectory() as folder, Server(folder) as server, server.client() as client:
            client.create("first", optimizer=ADAM, parameters={"w": [1]}).step({"w": [1]})
            times.append(1e3 * (time.perf_counter() - start))
    report("serve to first step", "1", sum(times) / len(times), 3000.0, "limit", 1.0)


def main():
    first_step()
    for measure in (many_sessions, json_step):
        with tempfile.TemporaryDirectory() as folder, Server(folder) as server, server.client() as client:
            measure(server, client)


if __name__ == "__main__":
    main()
