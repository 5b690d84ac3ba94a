"""A new session's first parameters, when the settings hold them."""

from typing import Any

import numpy as np

from gradwire.dtypes import BY_NAME, Tensor
from gradwire.errors import Invalid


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
