"""The routes. Each module here registers its operations as it is imported."""

from gradwire_service.api import federation, pages, sessions, system, tensors, tokens, versions  # noqa: F401
from gradwire_service.http.routing import OPERATIONS

__all__ = ["OPERATIONS"]
