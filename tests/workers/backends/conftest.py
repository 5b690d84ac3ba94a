from functools import cache

import pytest

from gradwire.errors import Invalid
from gradwire_workers.backends import select

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


@cache
def _backend(device):
    try:
        return select(device, wait=True)
    except Invalid as error:
        # Where there is a card, a backend that cannot start is a failure and not a reason to skip.
        if device != "cuda" or _has_card():
            raise
        return error


def _has_card():
    try:
        import cupy
    except ImportError:
        return False
    return cupy.is_available()


def _or_skip(device):
    backend = _backend(device)
    if isinstance(backend, Invalid):
        pytest.skip(f"needs a GPU: {backend.detail}")
    return backend


@pytest.fixture(scope="session", params=["numpy", "numba", CUDA])
def backend(request):
    return _or_skip(request.param)


@pytest.fixture(scope="session", params=["numba", CUDA])
def compiled(request):
    return _or_skip(request.param)


@pytest.fixture(scope="session")
def cuda():
    return _or_skip("cuda")
