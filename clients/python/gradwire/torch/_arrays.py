"""Between torch tensors and the SDK's arrays, sharing memory where both are on the host."""

import zlib
from collections.abc import Hashable, Mapping

import numpy as np
import torch

from gradwire.dtypes import BY_NAME, Tensor
from gradwire.errors import Invalid

# The dtypes that NumPy itself lacks. They pass between the two libraries as integers.
_EXTENDED = {
    getattr(torch, name): dtype
    for name, dtype in BY_NAME.items()
    if dtype.isbuiltin != 1 and name.startswith(("bfloat", "float"))
}
_FROM_EXTENDED = {dtype: own for own, dtype in _EXTENDED.items()}
_COMMON = frozenset((torch.float32, torch.float64, torch.float16))
_SMALL_BYTES = 1 << 14
_BLOCK = 1 << 18


def to_array(tensor: torch.Tensor) -> Tensor:
    """A view of a CPU tensor, or a copy of any other. Complex numbers are pairs, as in torch's optimizers."""
    try:
        if tensor.dtype in _COMMON:
            return tensor.numpy(force=True)
        if tensor.dtype in _EXTENDED:
            bits = tensor.detach().view(torch.int16 if tensor.itemsize == 2 else torch.int8)
            return bits.numpy(force=True).view(_EXTENDED[tensor.dtype])
        if tensor.is_complex():
            tensor = torch.view_as_real(tensor.resolve_conj())
        return tensor.numpy(force=True)
    except (TypeError, RuntimeError) as error:
        kind = f"{type(tensor).__name__} of {tensor.dtype} on {tensor.device}"
        raise Invalid(f"a {kind} cannot be sent: {error}") from None


def to_tensor(array: Tensor, like: torch.Tensor) -> torch.Tensor:
    """`array` as a CPU tensor, which is complex if `like` is."""
    array = np.require(array, requirements=("C", "A", "W"))
    if array.dtype in _FROM_EXTENDED:
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(_FROM_EXTENDED[array.dtype])
    tensor = torch.from_numpy(array)
    return torch.view_as_complex(tensor) if like.is_complex() and not tensor.is_complex() else tensor


def place_of(tensor: torch.Tensor) -> Hashable:
    """Equal for two tensors only if they are the same elements of the same memory."""
    address = tensor.data_ptr() if tensor.layout is torch.strided and tensor.numel() else 0
    return (tensor.device, address, tensor.dtype, tensor.shape, tensor.stride()) if address else id(tensor)


def tied_names(tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """The second names of tied weights, each with its first name."""
    first: dict[Hashable, str] = {}
    tied = {}
    for name, tensor in tensors.items():
        earlier = first.setdefault(place_of(tensor), name)
        # One plain tensor under two names only gives two of them the same first value.
        if earlier != name and (tensor is not tensors[earlier] or isinstance(tensor, torch.nn.Parameter)):
            tied[name] = earlier
    return tied


def shape_of(tensor: torch.Tensor) -> tuple[int, ...]:
    """The shape in which a tensor travels."""
    return (*tensor.shape, 2) if tensor.is_complex() else tuple(tensor.shape)


def shapes_of(tensors: Mapping[str, torch.Tensor]) -> dict[str, tuple[int, ...]]:
    return {name: shape_of(tensor) for name, tensor in tensors.items()}


def checksum(array: Tensor) -> int:
    return zlib.crc32(np.ravel(array).view(np.uint8).data)


def is_same(array: Tensor, other: Tensor) -> bool:
    """Whether they have the same shape, dtype and bits."""
    if array.shape != other.shape or array.dtype != other.dtype:
        return False
    if array.nbytes <= _SMALL_BYTES:
        return array.tobytes() == other.tobytes()
    # As integers, since NumPy is slow on 16-bit floats; in blocks, to keep the temporary in the cache.
    bits = f"u{array.itemsize}"
    array = array.view(bits)
    other = other.view(bits)
    rows = max(1, _BLOCK * len(array) // array.size)
    return all((array[i : i + rows] == other[i : i + rows]).all() for i in range(0, len(array), rows))
