import resource

import numpy as np
import psutil
import pytest

from tests.support.processes import Server

FLAGS = (
    "--device numpy --durability memory --max-body 48MiB --max-json 24MiB --max-fields 64KiB "
    "--max-header 1MiB --max-tensors 200 --max-rank 4 --max-name 50 --max-in-flight 64MiB --max-queue-s 0.2"
)


@pytest.fixture(scope="package")
def small(tmp_path_factory):
    """A server with low limits, which can map only 512 MiB more than it needs for a model of 24 MB."""
    env = {"GRADWIRE_MAX_POLLS": "16", "MALLOC_ARENA_MAX": "1"}
    with Server(tmp_path_factory.mktemp("small"), *FLAGS.split(), env=env) as running:
        with running.client() as client:
            w = {"w": np.zeros(3_000_000)}
            client.create("large", optimizer={"name": "sgd", "lr": 1}, parameters=w).step(w)
        process = psutil.Process(running.process.pid)
        if hasattr(process, "rlimit"):
            process.rlimit(resource.RLIMIT_AS, (process.memory_info().vms + (512 << 20),) * 2)
        yield running
        assert '"level": "error"' not in running.output()


@pytest.fixture(scope="package")
def http(small):
    with small.http() as connected:
        yield connected


@pytest.fixture
def url(http, name):
    """A session with one parameter, at 0."""
    settings = {"optimizer": {"name": "sgd", "lr": 1}, "parameters": {"w": 0}}
    http.put(f"/v1/sessions/{name}", json=settings).raise_for_status()
    return f"/v1/sessions/{name}"
