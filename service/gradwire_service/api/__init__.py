"""The routes. Each module here registers its operations as it is imported."""

from gradwire_service.api import (  # noqa: F401
    federation,
    pages,
    secure,
    sessions,
    study,
    system,
    tensors,
    tokens,
    versions,
)
from gradwire_service.http.routing import OPERATIONS

__all__ = ["OPERATIONS"]
