import functools

import pytest

from tests.support.twins import Twins


@pytest.fixture
def twins(client, name):
    return functools.partial(Twins, client, name)
