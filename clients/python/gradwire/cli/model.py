"""A new session's first parameters, from a safetensors file or from the settings."""

from pathlib import Path
from typing import Any

import numpy as np

from gradwire import codec
from gradwire.dtypes import BY_NAME, Tensor
from gradwire.errors import Error, Invalid


def read_model(paths: list[Path]) -> dict[str, Tensor]:
    """The tensors of a model's safetensors files, which stay on disk until they are sent."""
    tensors: dict[str, Tensor] = {}
    sources: dict[str, Path] = {}
    for path in dict.fromkeys(paths):
        for name, tensor in _read_file(path).items():
            if name in tensors:
                raise Invalid(f"{sources[name]} and {path} both hold the tensor {name!r}")
            tensors[name] = tensor
            sources[name] = path
    return tensors


def _read_file(path: Path) -> dict[str, Tensor]:
    try:
        body = np.memmap(path, mode="r") if path.stat().st_size else np.empty(0, np.uint8)
        tensors = codec.decode(body)[1]
    except Error as error:
        raise Invalid(f"{path}: {error.detail.replace('the body', 'it')}") from None
    if any(name.startswith("@") for name in tensors):
        raise Invalid(f"{path} is a checkpoint, with an optimizer's state; use `gradwire import`")
    return tensors


def inline_parameters(given: Any, dtype: str) -> dict[str, Tensor]:
    """The `parameters` of a settings file, in either of the forms that the HTTP API takes."""
    if not isinstance(given, dict):
        raise Invalid('parameters maps names to tensors, as in {"w": [1, 2]}')
    tensors = {}
    for name, value in given.items():
        flat = value if isinstance(value, dict) else {"data": value}
        try:
            array = np.asarray(flat["data"])
            if array.dtype.kind not in "if":
                raise ValueError("it holds something other than numbers")
            with np.errstate(over="ignore"):  # the server refuses the infinity, and names the tensor
                array = array.astype(BY_NAME[flat.get("dtype", dtype)])
            tensors[name] = array.reshape(flat.get("shape", array.shape))
        except (ValueError, TypeError, KeyError) as error:
            raise Invalid(f"parameters {name!r} cannot be read as a tensor: {error!r}") from None
    return tensors
