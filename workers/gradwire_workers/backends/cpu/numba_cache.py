"""Compiles a loop once for a machine. Numba keeps it beside the package, or in the user's cache folder."""

import hashlib
import pickle
from collections.abc import Callable
from contextlib import suppress
from types import FunctionType
from typing import Any

import numba
from llvmlite import binding

from gradwire_workers.backends.backend import BLOCK, LANES

_MACHINE = (binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten(), numba.__version__)
_alive: list[object] = []  # An entry point does not keep its machine code from being freed.


def _entry_point(function: Callable[..., Any], types: tuple[Any, ...], cached: bool) -> Callable[..., Any]:
    dispatcher = numba.njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True)(function)
    _alive.append(dispatcher)
    if cached:
        with suppress(RuntimeError):  # No folder can be written to.
            dispatcher.enable_caching()
    return dispatcher.compile(types)  # type: ignore[no-any-return]


def compiled(function: Callable[..., Any], *types: Any, source: str = "") -> Callable[..., Any]:
    """The bare entry point, which spares each call Numba's search for a matching signature.

    A function that was generated must come with its `source`.
    """
    # Numba files loops by name. Each gets its own, since two processes that add to one name can mix them up.
    identity = repr((source, [str(kind) for kind in types], BLOCK, LANES, _MACHINE))
    named = FunctionType(function.__code__, function.__globals__)
    named.__qualname__ = f"{function.__name__}_{hashlib.sha256(identity.encode()).hexdigest()[:32]}"
    try:
        return _entry_point(named, types, cached=True)
    except OSError, EOFError, pickle.UnpicklingError:  # The disk is full, or a crash cut a file short.
        return _entry_point(named, types, cached=False)
