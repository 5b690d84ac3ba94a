"""An Adam step from Node, beside the Python SDK's: `python -m benchmarks.typescript [SIZE...]`."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import models
from benchmarks.timing import durations_ms, report, summary
from tests.support import typescript
from tests.support.processes import Server, environment

_TURNS = 20
_TURN_S = 0.5
_WARM_S = 3.0
_TARGETS = {"1M": 1 / 1.5}

# For each line of input it steps for that many seconds, and prints the times.
_PROGRAM = """
import { createInterface } from "node:readline";
import { Client } from "gradwire";

const session = new Client().session(process.argv[2]);
const gradients = (await session.parameters()).parameters;
for await (const seconds of createInterface(process.stdin)) {
  const end = performance.now() + 1000 * seconds;
  const times = [];
  do {
    const start = performance.now();
    await session.step(gradients);
    times.push(performance.now() - start);
  } while (performance.now() < end);
  console.log(JSON.stringify(times));
}
"""


def measure(size, server, client, program):
    """The clients step one session in turns, so that a change in the machine's speed falls on both."""
    gradients = models.tensors(size)
    session = client.create(size, optimizer={"name": "adam"}, parameters=gradients)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(["node", program, size], env=environment(GRADWIRE_URL=server.url), **pipes) as node:

        def from_node(seconds):
            print(seconds, file=node.stdin, flush=True)
            return json.loads(node.stdout.readline())

        def from_python(seconds):
            return durations_ms(lambda: session.step(gradients), seconds, 1)

        times = {from_node: [], from_python: []}
        for turn in times:
            turn(_WARM_S)
        for _ in range(_TURNS):
            for turn, own in times.items():
                own += turn(_TURN_S)
    session.delete()
    return [*map(summary, times.values())]


def main():
    with tempfile.TemporaryDirectory() as folder, Server(folder) as server, server.client() as client:
        project = typescript.install(typescript.pack(Path(folder)), Path(folder))
        program = project / "steps.js"
        program.write_text(_PROGRAM)
        for size in sys.argv[1:] or ["1M"]:
            ours, theirs = measure(size, server, client, program)
            report("step from Node", size, ours, theirs, "Python SDK", _TARGETS.get(size))


if __name__ == "__main__":
    main()
