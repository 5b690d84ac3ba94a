import itertools

import pytest
from hypothesis import HealthCheck, settings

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
