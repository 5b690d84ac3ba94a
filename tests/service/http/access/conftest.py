import pytest

from tests.support.processes import Server


@pytest.fixture(scope="package")
def keyed(tmp_path_factory):
    flags = [
        "--device",
        "numpy",
        "--log-level",
        "debug",
        "--cors-origin",
        "https://app.example/,http://b.example",
    ]
    with Server(
        tmp_path_factory.mktemp("keyed"), *flags, env={"GRADWIRE_API_KEY": "the-key-4f9a"}
    ) as running:
        running.key = running.env["GRADWIRE_API_KEY"]
        yield running


@pytest.fixture(scope="package")
def owner(keyed):
    with keyed.client() as client:
        yield client


@pytest.fixture
def trial(owner, name):
    """A federated session, under a name that needs escaping in a path and in a token."""
    return owner.create(f"{name}/é.", federation={"quorum": 2}, parameters={"w": [0.0]})
