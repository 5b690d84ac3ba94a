"""The element types that a tensor may have, by their safetensors codes."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # An alias is not evaluated, so naming a `Tensor` loads no NumPy.
    import numpy as np
    from numpy.typing import NDArray

type Tensor = NDArray[Any]
type DType = np.dtype[Any]

MOST_DIMENSIONS = 64  # NumPy's own limit

if TYPE_CHECKING:
    from gradwire._dtype_tables import BY_CODE as BY_CODE
    from gradwire._dtype_tables import BY_NAME as BY_NAME
    from gradwire._dtype_tables import CODES as CODES
    from gradwire._dtype_tables import FLOATS as FLOATS
    from gradwire._dtype_tables import LARGEST as LARGEST
    from gradwire._dtype_tables import NAMES as NAMES
    from gradwire._dtype_tables import OPAQUE as OPAQUE
    from gradwire._dtype_tables import is_float as is_float
else:
    # The tables load on first use: ml_dtypes takes most of a second, and most commands move no tensor.
    def __getattr__(name):
        if name.startswith("_"):
            raise AttributeError(name)
        return globals().setdefault(name, getattr(import_module("gradwire._dtype_tables"), name))
