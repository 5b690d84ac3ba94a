"""Recovery, the disk at rest and backups, at 25M parameters: `python -m benchmarks.storage [SIZE]`."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import disk, models
from benchmarks.timing import report, summary
from tests.support.processes import GRADWIRE, Server, environment

_RECOVERIES = 6
_STEPS_BETWEEN = 5  # The kills then fall all over one cycle of the log.


def milliseconds(call):
    start = time.perf_counter()
    call()
    return 1e3 * (time.perf_counter() - start)


def main(size="25M"):
    gradients = models.tensors(size)
    with tempfile.TemporaryDirectory() as folder:
        server = Server(folder)
        cold = milliseconds(lambda: server.start().client().sessions())
        try:
            client = server.client()
            session = client.create("bench", optimizer={"name": "adam"}, parameters=gradients)
            recoveries = []
            for _ in range(_RECOVERIES):
                for _ in range(_STEPS_BETWEEN):
                    before = session.step(gradients)
                server.kill()
                recoveries.append(milliseconds(lambda: (server.start(), session.step(gradients))))
                assert session.status()["version"] == before.version + 1
            report("kill -9 to the next step", size, summary(recoveries), cold, "a cold start", 1 / 3)
            time.sleep(60)
            share = disk.used_bytes(server.data) / session.status()["state_bytes"]
            print(f"    after a minute at rest, the disk holds {share:.2f} times the state (target 1.2)")
            expected = session.parameters()
            for words in (["backup"], ["restore", "--if-exists", "replace"]):
                command = [*GRADWIRE, *words, Path(folder) / "backup", "--url", server.url]
                run = lambda command=command: subprocess.check_output(command, env=environment())  # noqa: E731
                report(f"gradwire {words[0]}", size, milliseconds(run))
            np.testing.assert_equal(dict(session.parameters()), dict(expected))
        finally:
            server.stop()


if __name__ == "__main__":
    main(*sys.argv[1:])
