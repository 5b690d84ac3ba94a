"""A caller's tensors, of any framework, as the arrays of a request's body."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from gradwire import codec
from gradwire.dtypes import Tensor
from gradwire.errors import Invalid


def encode(fields: Mapping[str, Any], tensors: Mapping[str, Mapping[str, Any]]) -> list[memoryview]:
    """The pieces of a body. `tensors` are by field, and those of "" go untagged."""
    arrays = {}
    for field, given in tensors.items():
        prefix = codec.tagged(field, "") if field else ""
        for name, value in given.items():
            if not isinstance(name, str) or name.startswith("@"):
                raise Invalid(f"a tensor's name is text that does not start with '@', unlike {name!r}")
            arrays[prefix + name] = value if type(value) is np.ndarray else as_array(name, value)
    return codec.encode(fields, arrays)


def as_array(name: str, value: Any) -> Tensor:
    if isinstance(value, np.ndarray):
        return value
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        from gradwire.torch._arrays import to_array

        # A quantization observer resizes its tiny buffers, which torch cannot once NumPy has had a view.
        return to_array(value if value.numel() > 1 else value.detach().clone())
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise Invalid(f"tensor {name!r} cannot be read as an array: {error}") from None
    # As in JSON, plain numbers are floats: [1, 2] is a parameter, not an integer buffer.
    return array.astype(float) if array.dtype.kind == "i" and not hasattr(value, "dtype") else array
