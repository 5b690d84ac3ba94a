"""The noise that a step adds to its gradients. Each tensor has a stream of its own, seeded by its name."""

import zlib
from collections.abc import Mapping

import numpy as np

from gradwire import codec
from gradwire.errors import NotFinite
from gradwire_workers.backends import Array, Backend

_PIECE = 1 << 16  # Even, so that no draw is split between two pieces.


def draw(
    backend: Backend, like: Mapping[str, Array], sigma: float, seed: tuple[int, ...]
) -> dict[str, Array]:
    """Noise in the shapes and dtypes of these arrays."""
    _, integers = codec.allocate({}, codec.Layout.of(like))
    for name, tensor in integers.items():
        bits = np.random.SFC64(_entropy(seed, name))  # NumPy promises that its raw stream never changes.
        flat = tensor.reshape(-1)
        for start in range(0, flat.size, _PIECE):
            piece = flat[start : start + _PIECE]
            piece[:] = bits.random_raw(-(-piece.size // 2)).view(np.int32)[: piece.size]
    noise = backend.upload(list(integers.values()), [array.dtype for array in like.values()])
    if not backend.make_gaussian(noise, sigma):
        raise NotFinite("the noise overflows the tensors' dtype; lower noise.scale")
    return dict(zip(like, noise, strict=True))


def draw_in_format_1(
    backend: Backend, like: Mapping[str, Array], sigma: float, seed: tuple[int, ...]
) -> dict[str, Array]:
    """The noise of a step that format 1 logged, which must replay with the bits that it had."""
    noise = [
        np.asarray(np.random.RandomState(np.random.PCG64(_entropy(seed, name))).normal(0, sigma, array.shape))
        for name, array in like.items()
    ]
    return dict(zip(like, backend.upload(noise, [array.dtype for array in like.values()]), strict=True))


def _entropy(seed: tuple[int, ...], name: str) -> list[int]:
    return [*seed, zlib.crc32(name.encode()), zlib.adler32(name.encode())]
