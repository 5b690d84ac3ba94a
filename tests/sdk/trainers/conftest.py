import pytest


@pytest.fixture(autouse=True)
def _default_client(server, monkeypatch):
    monkeypatch.setenv("GRADWIRE_URL", server.url)
