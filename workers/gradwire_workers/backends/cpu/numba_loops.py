"""Compiles the Numba backend's loops. None uses fast-math, which would change bits and hide NaN."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

import numba
import numpy as np
from ml_dtypes import bfloat16
from numba.extending import register_jitable

from gradwire_workers.backends.backend import BLOCK, LANES
from gradwire_workers.backends.cpu.numba_cache import compiled
from gradwire_workers.backends.cpu.numpy_backend import Loop
from gradwire_workers.backends.kernels import Kernel
from gradwire_workers.backends.trace import Program

_OPERATIONS = {
    "constant": "real({})",
    "add": "{} + {}",
    "subtract": "{} - {}",
    "multiply": "{} * {}",
    "divide": "{} / {}",
    "power": "{} ** {}",
    "negative": "-{}",
    "absolute": "abs({})",
    "sqrt": "np.sqrt({})",
    "less": "{} < {}",
    "less_equal": "{} <= {}",
    "equal": "{} == {}",
    "bitwise_and": "{} & {}",
    "bitwise_or": "{} | {}",
    "invert": "not {}",
    "where": "{1} if {0} else {2}",
}


def _flat(dtype: Any) -> Any:
    return numba.types.Array(numba.from_dtype(np.dtype(dtype)), 1, "C", aligned=False)


def _indented(lines: Iterable[str], depth: int = 1) -> list[str]:
    return ["    " * depth + line for line in lines]


def _element(program: Program) -> list[str]:
    """The arithmetic of element `i`."""
    return [
        *(f"x{i} = a{i}[i]" for i in program.loads),
        *(f"{line.target} = {_OPERATIONS[line.operation].format(*line.operands)}" for line in program.lines),
    ]


def _compile_source(program: Program, body: list[str], outs: Sequence[str] = ()) -> Callable[..., Any]:
    """A function of the float64 `outs`, and of the program's arrays and scalars."""
    arrays = [f"a{i}" for i in range(program.arrays)]
    scalars = range(program.scalars)
    start = [
        f"if {' or '.join(f'{array}.size != a0.size' for array in arrays)}:",
        "    raise ValueError('the arrays of an update differ in size')",
        *(f"h{i} = real(s{i})" for i in scalars),
    ]
    head = f"def loop({', '.join([*outs, *arrays, *(f's{i}' for i in scalars)])}):"
    source = "\n".join([head, *_indented(start + body)])
    namespace: dict[str, Any] = {"__name__": __name__, "np": np, "real": np.dtype(program.dtype).type}
    # The source is made of the tracer's own names, never of a user's text.
    exec(compile(source, __file__, "exec"), namespace)  # Numba caches only a function that names a file.
    types = [_flat(np.float64)] * len(outs) + [_flat(program.dtype)] * program.arrays
    return compiled(namespace["loop"], *types, *[numba.float64] * program.scalars, source=source)


@cache
def kernel_loop(kernel: Kernel) -> Callable[..., bool]:
    program = kernel.program
    element = [
        *_element(program),
        *(f"a{i}[i] = {value}" for i, value in program.stores),
        f"failed = np.int32(failed + np.int32(not {program.finite}))",  # an early return would not vectorize
    ]
    body = ["failed = np.int32(0)", "for i in range(a0.size):", *_indented(element), "return not failed"]
    return _compile_source(program, body)


@cache
def terms_loop(kernel: Kernel) -> Callable[..., None]:
    program = kernel.program
    count = len(program.terms)
    element = [
        "i = np.uint64(start + j)",
        *_element(program),
        *(f"lanes[np.uint64({k * LANES} + j)] += np.float64({term})" for k, term in enumerate(program.terms)),
    ]
    body = [
        f"lanes = np.empty({count * LANES})",
        f"for block in range(sums.size // {count}):",
        f"    for j in range({count * LANES}):",
        "        lanes[j] = 0.0",
        f"    stop = min(a0.size, (block + 1) * {BLOCK})",
        f"    for start in range(block * {BLOCK}, stop, {LANES}):",
        f"        for j in range(min({LANES}, stop - start)):",
        *_indented(element, 3),
        f"    for k in range({count}):",
        f"        half = {LANES // 2}",
        "        while half:",
        f"            for j in range(k * {LANES}, k * {LANES} + half):",
        "                lanes[np.uint64(j)] += lanes[np.uint64(j + half)]",
        "            half //= 2",
        f"        sums[block * {count} + k] = lanes[k * {LANES}]",
    ]
    return _compile_source(program, body, outs=["sums"])


def _nothing() -> None:
    pass


def first_loop(_: object) -> Callable[[], None]:
    """Numba sets itself up for its first loop, which takes far longer than loading any later one."""
    return compiled(_nothing)


@register_jitable(inline="always")  # type: ignore[untyped-decorator]
def _sum_block(array: np.ndarray, start: int, stop: int, lanes: np.ndarray) -> float:
    for j in range(LANES):
        lanes[j] = 0.0
    while start + 4 * LANES <= stop:
        for j in range(LANES):
            lane = lanes[j]
            for row in range(4):
                x = np.float64(array[np.uint64(start + row * LANES + j)])
                lane += x * x
            lanes[j] = lane
        start += 4 * LANES
    while start < stop:
        for j in range(min(LANES, stop - start)):
            x = np.float64(array[np.uint64(start + j)])
            lanes[j] += x * x
        start += LANES
    half = LANES // 2
    while half:
        for j in range(half):
            lanes[j] += lanes[np.uint64(j + half)]
        half //= 2
    return float(lanes[0])


def _sum_blocks(array: np.ndarray, sums: np.ndarray) -> None:
    lanes = np.empty(LANES)
    for block in range(sums.size):
        sums[block] = _sum_block(array, block * BLOCK, min(array.size, (block + 1) * BLOCK), lanes)


def _sum_bounded_blocks(array: np.ndarray, bounds: np.ndarray, sums: np.ndarray) -> None:
    lanes = np.empty(LANES)
    for block in range(sums.size):
        sums[block] = _sum_block(array, bounds[block], bounds[block + 1], lanes)


@cache
def bounded_sum_loop(key: tuple[str, str]) -> Callable[..., None]:
    return compiled(_sum_bounded_blocks, _flat(key[1]), _flat(np.int64), _flat(np.float64))


@cache
def sum_loop(dtype: np.dtype) -> Loop:
    return compiled(_sum_blocks, _flat(dtype), _flat(np.float64))


def _accumulate(total: np.ndarray, value: np.ndarray, base: np.ndarray | None, factor: float) -> None:
    if base is None:
        for i in range(total.size):
            total[i] += np.float64(value[i]) * factor
    else:
        for i in range(total.size):
            total[i] += (np.float64(value[i]) - np.float64(base[i])) * factor


@cache
def accumulate_loop(key: tuple[str, str]) -> Callable[..., None]:
    flat = _flat(key[1])
    return compiled(_accumulate, _flat(np.float64), flat, numba.optional(flat), numba.float64)


# Numba has no 16-bit floats, so the casts work on bits. The numbers below are float32 bit patterns.
_INFINITY = 0x7F800000
_HALF_NORMAL = 0x38800000  # 2^-14, the smallest normal float16
_REBIAS = (127 - 15) << 23


def _from_float16(source: np.ndarray, target: np.ndarray) -> None:
    for i in range(source.size):
        size = np.int32(source[i] & 0x7FFF)
        subnormal = np.float32(np.float32(size) * np.float32(2.0**-24)).view(np.uint32)
        normal = np.uint32((size << 13) + (_REBIAS if size < 0x7C00 else 2 * _REBIAS))
        target[i] = (subnormal if size < 0x400 else normal) | np.uint32((source[i] & 0x8000) << 16)


def _to_float16(source: np.ndarray, target: np.ndarray) -> None:
    for i in range(source.size):
        size = np.int32(source[i] & 0x7FFFFFFF)
        # Floats near 1/2 are 2^-24 apart, as subnormal halves are, so this sum does the rounding.
        shifted = np.float32(np.int32(size).view(np.float32) + np.float32(0.5)).view(np.int32)
        normal = min(np.int32(np.int32(size - _REBIAS + 0xFFF + (size >> 13 & 1)) >> 13), np.int32(0x7C00))
        half = np.uint16(shifted) if size < _HALF_NORMAL else np.uint16(normal)
        target[i] = (np.uint16(0x7E00) if size > _INFINITY else half) | np.uint16(source[i] >> 16 & 0x8000)


def _from_bfloat16(source: np.ndarray, target: np.ndarray) -> None:
    for i in range(source.size):
        target[i] = source[i] << 16


def _to_bfloat16(source: np.ndarray, target: np.ndarray) -> None:
    for i in range(source.size):
        bits = source[i]
        rounded = np.uint32(bits + 0x7FFF + (bits >> 16 & 1))
        target[i] = (np.uint32(bits | 0x400000) if np.int32(bits & 0x7FFFFFFF) > _INFINITY else rounded) >> 16


_CASTS = {
    (np.dtype(np.float16), np.dtype(np.float32)): _from_float16,
    (np.dtype(np.float32), np.dtype(np.float16)): _to_float16,
    (np.dtype(bfloat16), np.dtype(np.float32)): _from_bfloat16,
    (np.dtype(np.float32), np.dtype(bfloat16)): _to_bfloat16,
}


@cache
def cast_loop(dtypes: tuple[np.dtype, np.dtype]) -> Loop | None:
    """None for a cast that NumPy does well."""
    if dtypes not in _CASTS:
        return None
    # The entry point checks only the item size, so the float arrays need no view as integers.
    return compiled(_CASTS[dtypes], *(_flat(f"u{dtype.itemsize}") for dtype in dtypes))
