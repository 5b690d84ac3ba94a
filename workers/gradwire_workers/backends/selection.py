"""Chooses the backend that `--device` names."""

import importlib
import importlib.util
import re

from gradwire.errors import Invalid
from gradwire_workers.backends.backend import Backend
from gradwire_workers.backends.cpu.numba_backend import NumbaBackend
from gradwire_workers.backends.cpu.numpy_backend import NumpyBackend
from gradwire_workers.runtime.schema import quoted


def _cuda(index: int, wait: bool) -> Backend:
    if importlib.util.find_spec("cupy") is None:
        raise Invalid("CuPy is not installed; gradwire[cuda12] and gradwire[cuda13] bring it")
    try:
        from gradwire_workers.backends.cuda.backend import CudaBackend

        return CudaBackend(index, wait=wait)
    except Exception as error:  # a missing driver, card or compiler each fail in their own way
        raise Invalid(f"cuda:{index} cannot run a kernel: {type(error).__name__}: {error}") from error


def select(device: str, *, wait: bool = False) -> Backend:
    """The backend for auto, cuda, cuda:N, numba or numpy. With `wait`, NumPy never stands in for Numba."""
    if cuda := re.fullmatch(r"cuda(?::([0-9]{1,3}))?", device):
        return _cuda(int(cuda[1] or 0), wait)
    if device == "numpy":
        return NumpyBackend("as asked")
    if device == "numba":
        try:
            importlib.import_module("numba")
        except (ImportError, OSError) as error:
            raise Invalid(f"Numba cannot be loaded: {error}") from error
        return NumbaBackend("as asked", wait=wait)
    if device != "auto":
        raise Invalid(f"unknown device {quoted(device)}; use auto, cuda, cuda:N, numba or numpy")
    try:
        return _cuda(0, wait)
    except Invalid as error:
        if importlib.util.find_spec("numba") is None:
            return NumpyBackend(f"Numba is not installed, and {error.detail}")
        return NumbaBackend(error.detail, wait=wait)
