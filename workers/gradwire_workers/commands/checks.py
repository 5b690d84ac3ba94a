"""Checks of a request's tensors and versions. Each error names the tensor and what would work."""

import math
from collections.abc import Mapping

import numpy as np

from gradwire.dtypes import CODES, LARGEST, NAMES, OPAQUE, DType, Tensor, is_float
from gradwire.errors import Conflict, Invalid, NotFinite, Stale
from gradwire_workers.backends import Array, Backend
from gradwire_workers.runtime.schema import quoted
from gradwire_workers.session.arrays import Inputs
from gradwire_workers.session.state import Session, TensorInfo


def require_same(session: Session, session_id: str | None) -> None:
    if session_id not in (None, session.id):
        raise Stale(
            "the session was replaced by another of the same name; read its parameters again",
            version=session.version,
        )


def staleness(session: Session, base_version: int | None, allowed: float) -> int:
    """How many versions `base_version` is behind, if that is allowed."""
    behind = 0 if base_version is None else session.version - base_version
    if not 0 <= behind <= allowed:
        raise Stale(
            f"base_version is {base_version}, but the session is at version {session.version}; "
            "read the parameters again",
            version=session.version,
        )
    if behind and session.version - behind < next(reversed(session.rewinds), 0):
        raise Stale(
            f"base_version is {base_version}, from before a rewind; read the parameters again",
            version=session.version,
        )
    return behind


def require_no_round(session: Session) -> None:
    """Refuses to move the model from under a round whose contributions all start from this version."""
    if session.participants and session.federation().traits.synchronous:
        raise Conflict("the open round has contributions to this version; close or abandon it first")


def fit_shape(inputs: Inputs, field: str, name: str, shape: tuple[int, ...]) -> None:
    """Requires `shape`. Only a lone number or nothing is reshaped, since R writes `x` and `[x]` alike."""
    tensor = inputs[field][name]
    if tensor.shape == shape:
        return
    if {tensor.shape, shape} == {(), (1,)} or (tensor.size == 0 == math.prod(shape)):
        inputs[field][name] = tensor.reshape(shape)
        inputs.altered = True
        return
    hint = ""
    if tensor.shape == shape[::-1]:
        hint = "; it looks transposed, and tensors are row-major"
    elif tensor.size == math.prod(shape):
        hint = '; flat data goes as {"shape": [...], "data": [...]}'
    raise Invalid(f"{field} {quoted(name)} has shape {list(tensor.shape)}, not {list(shape)}{hint}")


def row_indices(name: str, given: Tensor, shape: tuple[int, ...]) -> Tensor:
    """`given` as a vector of indices into the first axis of `shape`."""
    where = f"rows {quoted(name)}"
    if not shape:
        raise Invalid(f"{where}: the tensor is a scalar, and has no rows")
    if given.ndim > 1 or given.dtype == bool:
        raise Invalid(f"{where} must be a flat list of indices")
    indices = given.reshape(-1)
    with np.errstate(invalid="ignore"):
        wrong = ~((indices >= 0) & (indices < shape[0]) & (indices == indices.astype(np.int64)))
    if wrong.any():
        raise Invalid(
            f"{where} holds {indices[wrong][0]}; indices are whole numbers from 0 to {shape[0] - 1}"
        )
    return indices


def norms(
    backend: Backend, field: str, given: Mapping[str, Tensor], arrays: Mapping[str, Array]
) -> list[float]:
    """The norm of each of `arrays`, the device's form of `given`. The same pass finds NaN and Inf."""
    found = [math.sqrt(total) for total in backend.sum_squares(list(arrays.values()))]
    if not math.isfinite(sum(found)):
        for index, (name, array) in enumerate(arrays.items()):
            if not math.isfinite(found[index]):
                found[index] = _scaled_norm(backend, field, name, given[name], array)
    return found


def _scaled_norm(backend: Backend, field: str, name: str, given: Tensor, array: Array) -> float:
    largest = float(abs(array).max())
    if not math.isfinite(largest):
        raise _not_finite(field, name, given, array.dtype)
    # The elements are finite and their squares are not. A power of two scales them without rounding.
    scale = math.ldexp(1.0, 1 - math.frexp(largest)[1])
    return math.sqrt(backend.sum_squares([array * scale])[0]) / scale


def require_fit(field: str, name: str, given: Tensor, info: TensorInfo) -> None:
    """Refuses values that the session's tensor cannot hold. A buffer may hold infinities."""
    if given.dtype == info.dtype:
        return
    if CODES[given.dtype] in OPAQUE or info.code in OPAQUE:
        with np.errstate(all="ignore"):
            is_master = (
                given.dtype == info.master and (given.astype(info.dtype).astype(info.master) == given).all()
            )
        if not is_master:
            raise Invalid(f"{field} {quoted(name)} has dtype {NAMES[given.dtype]}, not {NAMES[info.dtype]}")
        return
    if (
        info.buffer
        and is_float(given.dtype)
        and is_float(info.dtype)
        and np.isinf(np.array(np.inf).astype(info.dtype))
    ):
        infinite = np.isinf(given)
        given = np.where(infinite, 0, given) if infinite.any() else given
    require_range(field, name, given, info.dtype)


def require_no_nan(field: str, name: str, given: Tensor) -> None:
    if np.isnan(given).any():
        raise _not_finite(field, name, np.where(np.isinf(given), 0, given), given.dtype)


def require_range(field: str, name: str, given: Tensor, dtype: DType) -> None:
    """Refuses values that `dtype` cannot hold: too large for a float, or inexact as an integer."""
    if given.dtype == dtype or not given.size:
        return
    with np.errstate(all="ignore"):
        if is_float(dtype):
            if not max(float(given.max()), -float(given.min())) <= LARGEST[dtype]:
                raise _not_finite(field, name, given, dtype)
            return
        exact = given.astype(dtype) == given
        if is_float(given.dtype):
            exact &= abs(given.astype(float)) < 2**53  # beyond that, JSON has rounded it already
    if not exact.all():
        raise Invalid(f"{field} {quoted(name)} holds {given[~exact].flat[0]}, which is not exact as {dtype}")


def _not_finite(field: str, name: str, given: Tensor, dtype: DType) -> NotFinite:
    finite = np.isfinite(given)
    if finite.all():
        return NotFinite(f"{field} {quoted(name)} holds values too large for {dtype}")
    place = tuple(map(int, np.unravel_index(finite.argmin(), given.shape)))
    return NotFinite(
        f"{field} {quoted(name)} holds {given[place]} at index {list(place)}; values must be finite"
    )
