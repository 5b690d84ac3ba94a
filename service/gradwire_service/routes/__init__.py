"""The routes. Each module here registers its operations as it is imported."""

from gradwire_service.routes import federation, pages, sessions, system, tensors, tokens  # noqa: F401
from gradwire_service.routing import OPERATIONS

__all__ = ["OPERATIONS"]
