import pytest

from tests.support.topologies import Standalone


@pytest.fixture
def redis(tmp_path):
    with Standalone(tmp_path / "redis") as running:
        yield running
