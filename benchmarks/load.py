"""Many connections at once, with bad requests mixed in: `python -m benchmarks.load [CONNECTIONS [SECONDS]]`.

Each gradient is 1 and the rate is 1, so a parameter is minus the number of steps applied to it.
"""

import asyncio
import json
import random
import resource
import sys
import tempfile
import time
from collections import Counter

import numpy as np
import psutil
import uvloop

from gradwire import codec
from tests.support.processes import Server
from tests.support.wire import BINARY, head

SIZES = [10] * 18 + [1_000, 30_000]  # of the sessions; the last is large enough for the byte budget
GROWTH = 1.1  # the most that memory may grow from the second quarter of the run to the last


class Load:
    def __init__(self, server, seconds):
        self.server, self.end = server, time.monotonic() + seconds
        self.statuses, self.unexpected = Counter(), Counter()
        self.steps = [[] for _ in SIZES]  # the step number in each acknowledgement
        self.good = [
            [
                (codec.pack({}, {"w": np.ones(n)}).tobytes(), BINARY),
                (json.dumps({"gradients": {"w": [1] * n}}).encode(), {}),
            ]
            for n in SIZES
        ]

    def bad(self, index):
        """A body, its headers, and the status that it must get."""
        (binary, _), (text, _) = self.good[index]
        return [
            (binary[:-1], BINARY, 400),
            (binary[:-8] + np.float64("nan").tobytes(), BINARY, 422),
            (text[:-2], {}, 400),
            (text.replace(b"1]", b"null]"), {}, 422),
            (text.replace(b'"w"', b'"v"'), {}, 422),
            (text, {"Content-Type": "text/csv"}, 415),
            (text, {"Origin": "https://other.example"}, 403),
            (text, {"Authorization": "Bearer gwt_YQ.0"}, 401),
        ]

    async def connection(self, number):
        rng, index = random.Random(number), number % len(SIZES)
        path, sequence = f"/v1/sessions/s{index}/step", 0
        reader, writer = await asyncio.open_connection("127.0.0.1", self.server.port)

        async def post(body, headers, expected):
            writer.write(head("POST", path, len(body), {"Accept": codec.MEDIA_TYPE, **headers}) + body)
            lines = await reader.readuntil(b"\r\n\r\n")
            status, length = int(lines[9:12]), int(lines.split(b"content-length: ")[1].split()[0])
            reply = await reader.readexactly(length)
            self.statuses[status] += 1
            if status not in (expected, 429):
                self.unexpected[reply[:200]] += 1
            return codec.decode(np.frombuffer(reply, np.uint8))[0] if status == 200 else None

        while time.monotonic() < self.end:
            luck, (body, headers) = rng.random(), rng.choice(self.good[index])
            if luck < 0.2:
                await post(*rng.choice(self.bad(index)))
            elif luck < 0.22:
                writer.write(rng.choice([head("POST", path, len(body), headers) + body[:-1], b"\0garbage"]))
                writer.close()
                self.statuses["broken off"] += 1
                reader, writer = await asyncio.open_connection("127.0.0.1", self.server.port)
            else:
                sequence += 1
                headers = {**headers, "Idempotency-Key": number, "Idempotency-Sequence": sequence}
                if fields := await post(body, headers, 200):
                    self.steps[index].append(fields["step"])
                    if luck > 0.95:
                        await post(body, headers, 200)  # a retry, which must not count
        writer.close()

    async def run(self, connections):
        """The server's memory, second by second."""
        process, memory = psutil.Process(self.server.process.pid), []
        work = asyncio.gather(*map(self.connection, range(connections)))
        while not work.done():
            memory.append(process.memory_info().rss / 1e6)
            await asyncio.wait([work], timeout=1)
        await work
        return memory


def main(connections=1000, seconds=60):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, connections + 1024), hard))
    with tempfile.TemporaryDirectory() as folder, Server(folder) as server, server.client() as client:
        sessions = [
            client.create(f"s{index}", optimizer={"name": "sgd", "lr": 1}, parameters={"w": np.zeros(size)})
            for index, size in enumerate(SIZES)
        ]
        load = Load(server, seconds)
        peaks = [max(part) for part in np.array_split(uvloop.run(load.run(connections)), 4)]
        print(f"{connections} connections for {seconds} s: {sum(map(len, load.steps))} steps acknowledged")
        print("replies:", dict(load.statuses))
        print("the server's peak memory in each quarter, MB:", *(f"{peak:.0f}" for peak in peaks))
        assert not load.unexpected, load.unexpected
        assert '"level": "error"' not in server.output(), server.output()
        for session, steps in zip(sessions, load.steps, strict=True):
            assert sorted(steps) == list(range(1, len(steps) + 1))
            assert (session.parameters()["w"] == -len(steps)).all()
        assert peaks[3] <= GROWTH * peaks[1], "memory is still growing"
        print("no 500, memory level, and every acknowledged step counted once")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
