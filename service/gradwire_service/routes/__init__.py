"""The routes. Each module here registers its operations as it is imported."""

import pkgutil
from importlib import import_module

from gradwire_service.routing import OPERATIONS

# Routes are matched in order, so the busiest come first.
for _module in ("tensors", *(found.name for found in pkgutil.iter_modules(__path__))):
    import_module(f"{__name__}.{_module}")

__all__ = ["OPERATIONS"]
