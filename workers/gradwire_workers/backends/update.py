"""What a backend is asked to do."""

from typing import Any

import msgspec
import numpy as np

from gradwire_workers.rules import Rule

type Array = Any  # a NumPy or CuPy array


class Update(msgspec.Struct, gc=False):
    """One step of one tensor. The arrays are C-contiguous and share one dtype, float32 or float64."""

    rule: Rule
    scalars: tuple[float, ...]  # from `Rule.plan`
    parameter: Array
    gradient: Array
    state: tuple[Array, ...]  # in the order of `Rule.slots`
    limit: float  # a parameter beyond this magnitude counts as not finite
    clip_value: float | None = None
    scale: float | None = None
    noise: Array | None = None
    rows: np.ndarray | None = None  # sorted and unique; gradient and noise then have one row an index
    average: Array | None = None  # moves by `average_share` of its way to the new parameter, in every row
    average_share: float = 0.0
    step: object = None  # one object for the updates of one session's step, whose rules may share sums
