"""Finds the implementations in a package, so that adding one means adding only its file."""

import importlib
import pkgutil
from collections.abc import Sequence
from types import ModuleType


def modules_in(package: str) -> list[ModuleType]:
    folders = importlib.import_module(package).__path__
    return [importlib.import_module(f"{package}.{module.name}") for module in pkgutil.iter_modules(folders)]


def classes_by_name[T](package: str, base: type[T], first: Sequence[str] = ()) -> dict[str, type[T]]:
    """The subclasses of `base` that set a `name` of their own. The names in `first` lead, in that order."""
    found = {}
    for module in modules_in(package):
        for kind in vars(module).values():
            if isinstance(kind, type) and issubclass(kind, base) and "name" in vars(kind):
                found[vars(kind)["name"]] = kind
    return {name: found[name] for name in first} | found
