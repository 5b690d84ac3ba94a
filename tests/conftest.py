import itertools

import pytest
from hypothesis import HealthCheck, settings

from tests.support import stores
from tests.support.processes import Server

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

_names = itertools.count()


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """One default `gradwire serve`, shared by the tests that do it no harm."""
    with Server(tmp_path_factory.mktemp("shared")) as running:
        yield running
        assert '"level": "error"' not in running.output()


@pytest.fixture(scope="session")
def client(server):
    with server.client() as connected:
        yield connected


@pytest.fixture(scope="session")
def http(server):
    with server.http() as connected:
        yield connected


@pytest.fixture
def name():
    """A session name that no other test uses."""
    return f"test-{next(_names)}"


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    """An S3 server, which this process and its children reach through the AWS variables."""
    stores.require_weed()
    with stores.SeaweedFS(tmp_path_factory.mktemp("s3")) as running, pytest.MonkeyPatch.context() as patch:
        for name, value in running.variables.items():
            patch.setenv(name, value)
        yield running


@pytest.fixture(params=stores.STORES)
def blobs(request, tmp_path):
    """Each store in turn, as `--blobs` names it."""
    return stores.address(request.param, tmp_path, request)
