import pytest


@pytest.fixture
def federate(client, name):
    """Creates this test's session from its parameters and federation settings."""

    def create(parameters, optimizer=None, **federation):
        return client.create(name, parameters=parameters, optimizer=optimizer, federation=federation)

    return create
