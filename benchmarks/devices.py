"""The SDK's step on a GPU worker, beside that on the same host's CPU: `python -m benchmarks.devices`."""

import tempfile
from contextlib import ExitStack
from functools import partial

from benchmarks import models
from benchmarks.timing import report, side_by_side, timed
from tests.support.processes import Server


def main():
    gradients = models.tensors("25M")
    with ExitStack() as stack:
        steps = []
        for device in ("cuda", "numba"):
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            # Without the disk, which would hide any difference.
            server = stack.enter_context(Server(folder, "--device", device, "--durability", "memory"))
            client = stack.enter_context(server.client())
            session = client.create("bench", optimizer={"name": "adam"}, parameters=gradients)
            steps.append(partial(session.step, gradients))
            timed(steps[-1], 0, least=9, warm_s=3)
        report("SDK step on the GPU", "25M", *side_by_side(steps, 0, least=10), "on the CPU", 1.0)


if __name__ == "__main__":
    main()
