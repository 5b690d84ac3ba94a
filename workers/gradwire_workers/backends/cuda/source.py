"""The CUDA C++ of the kernels. It needs no header and no CuPy, so NVRTC alone can check it.

Each kernel works through a table of 8-byte words with an entry for each tensor. It holds every entry's first
block, then every size, every `out` address, every entry's array addresses, and every entry's scalars.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from gradwire_workers.backends.backend import BLOCK, LANES
from gradwire_workers.backends.trace import CONDITIONS, Program


class Source(NamedTuple):
    code: str  # defines `run(table, count)`
    span: int  # how much of `size` one block covers
    threads: int


_THREADS = 256
_BLOCK_BYTES = 4 * _THREADS * 16  # each thread moves four 16-byte vectors an array

_ARITHMETIC = {"add": "add.rn", "subtract": "sub.rn", "multiply": "mul.rn", "divide": "div.rn"}
_UNARY = {"sqrt": "sqrt.rn", "negative": "neg", "absolute": "abs"}
_COMPARISONS = {"less": "lt", "less_equal": "le", "equal": "eq"}
_OPERATIONS = {
    **{name: f"ieee_{name}({{}}, {{}})" for name in (*_ARITHMETIC, *_COMPARISONS)},
    **{name: f"ieee_{name}({{}})" for name in _UNARY},
    "constant": "real({})",
    "power": "pow({}, {})",
    "bitwise_and": "{} & {}",
    "bitwise_or": "{} | {}",
    "invert": "!{}",
    "where": "{} ? {} : {}",
}


def _ieee(dtype: str) -> str:
    """Arithmetic as inline PTX, which is never fused and escapes the flush-to-zero that CuPy forces."""
    real, ptx, r = ("float", "f32", "f") if dtype == "float32" else ("double", "f64", "d")
    one = f'"{r}"(a)'
    two = f'"{r}"(a), "{r}"(b)'
    functions = [
        f'{real} ieee_{name}({real} a, {real} b) {{ asm("{op}.{ptx} %0, %1, %2;" : "={r}"(a) : {two});'
        for name, op in _ARITHMETIC.items()
    ] + [
        f'{real} ieee_{name}({real} a) {{ asm("{op}.{ptx} %0, %1;" : "={r}"(a) : {one});'
        for name, op in _UNARY.items()
    ]
    tests = [
        f"bool ieee_{name}({real} a, {real} b) {{ unsigned t; "
        f'asm("{{ .reg .pred p; setp.{op}.{ptx} p, %1, %2; selp.u32 %0, 1, 0, p; }}" : "=r"(t) : {two});'
        for name, op in _COMPARISONS.items()
    ]
    return "".join(
        [f"INLINE {function} return a; }}\n" for function in functions]
        + [f"INLINE {test} return t; }}\n" for test in tests]
    )


_PRELUDE = f"""
#define INLINE __device__ __forceinline__
typedef long long Index;
{_ieee("float32")}{_ieee("float64")}
INLINE void convert(double a, double &b) {{ b = a; }}
INLINE void convert(double a, float &b) {{ asm("cvt.rn.f32.f64 %0, %1;" : "=f"(b) : "d"(a)); }}
INLINE void convert(float a, double &b) {{ asm("cvt.f64.f32 %0, %1;" : "=d"(b) : "f"(a)); }}
"""


def _source(real: str, arrays: int, scalars: int, span: int, threads: int, helpers: str, body: str) -> Source:
    code = f"""{_PRELUDE}
typedef {real} real;
struct Row {{ void *out; real *a[{arrays}]; double h[{max(1, scalars)}]; }};
{helpers}
extern "C" __global__ void __launch_bounds__({threads}) run(const Index *__restrict__ table, Index count) {{
    int low = 0;
    for (int high = count; high - low > 1;) {{
        const int middle = (low + high) / 2;
        if (table[middle] <= blockIdx.x) low = middle; else high = middle;
    }}
    const Index block = blockIdx.x - table[low], start = block * {span};
    const int size = min((Index){span}, table[count + low] - start);
    const Index *addresses = table + 3 * count, *scalars = addresses + {arrays} * count;
    Row row;
    row.out = (void *)table[2 * count + low];
    #pragma unroll
    for (int i = 0; i < {arrays}; i++) row.a[i] = (real *)addresses[{arrays} * low + i];
    #pragma unroll
    for (int i = 0; i < {scalars}; i++) row.h[i] = __longlong_as_double(scalars[{scalars} * low + i]);
{body}
}}
"""
    return Source(code, span, threads)


def _real(dtype: str) -> str:
    return "float" if dtype == "float32" else "double"


def _arithmetic(program: Program) -> list[str]:
    """From an element's `x0`, `x1`, ... to the program's results."""
    return [
        *(f"real h{i}; convert(row.h[{i}], h{i});" for i in range(program.scalars)),
        *(
            f"const {'bool' if line.operation in CONDITIONS else 'real'} {line.target} = "
            f"{_OPERATIONS[line.operation].format(*line.operands)};"
            for line in program.lines
        ),
    ]


@cache
def update_source(program: Program) -> Source:
    """Runs a traced program, and sets the byte at `out` if a result is not finite."""
    arrays = range(program.arrays)
    stored = [i for i, _ in program.stores]
    lines = [*_arithmetic(program), *(f"x{i} = {value};" for i, value in program.stores)]
    element = "\n    ".join(lines)
    helpers = f"""
template <int N> struct alignas(N * sizeof(real)) Pack {{ real x[N]; }};

INLINE bool element(const Row &row, {", ".join(f"real &x{i}" for i in arrays)}) {{
    {element}
    return {program.finite};
}}

template <int N> INLINE bool elements(const Row &row, Index at) {{
    Pack<N> {", ".join(f"p{i}" for i in arrays)};
    {" ".join(f"p{i} = *(const Pack<N> *)(row.a[{i}] + at);" for i in program.loads)}
    bool finite = true;
    #pragma unroll
    for (int j = 0; j < N; j++) finite &= element(row, {", ".join(f"p{i}.x[j]" for i in arrays)});
    {" ".join(f"*(Pack<N> *)(row.a[{i}] + at) = p{i};" for i in stored)}
    return finite;
}}
"""
    body = f"""
    const int N = 16 / sizeof(real);
    const bool aligned = ({" | ".join(f"(Index)row.a[{i}]" for i in arrays)}) % 16 == 0;
    const int packed = aligned ? size / N * N : 0;
    bool finite = true;
    #pragma unroll 1
    for (int i = threadIdx.x * N; i < packed; i += {_THREADS} * N) finite &= elements<N>(row, start + i);
    #pragma unroll 1
    for (int i = packed + threadIdx.x; i < size; i += {_THREADS}) finite &= elements<1>(row, start + i);
    if (!finite) *(char *)row.out = 1;"""
    span = _BLOCK_BYTES // np.dtype(program.dtype).itemsize
    return _source(_real(program.dtype), program.arrays, program.scalars, span, _THREADS, helpers, body)


@cache
def sum_source(dtype: str) -> Source:
    """Writes the sum of squares of each block to the doubles at `out`. Each thread is one lane."""
    body = f"""
    __shared__ double lanes[{LANES}];
    double lane = 0;
    #pragma unroll 16
    for (int i = threadIdx.x; i < size; i += {LANES}) {{
        double x;
        convert(row.a[0][start + i], x);
        lane = ieee_add(lane, ieee_multiply(x, x));
    }}
    lanes[threadIdx.x] = lane;
    for (int half = {LANES // 2}; half; half /= 2) {{
        __syncthreads();
        if (threadIdx.x < half) lanes[threadIdx.x] = ieee_add(lanes[threadIdx.x], lanes[threadIdx.x + half]);
    }}
    if (threadIdx.x == 0) ((double *)row.out)[block] = lanes[0];"""
    return _source(_real(dtype), 1, 0, BLOCK, LANES, "", body)


@cache
def terms_source(program: Program) -> Source:
    """Writes each block's sum of each term to the doubles at `out`. Each thread is one lane."""
    count = len(program.terms)
    lines = [
        *(f"const real x{i} = row.a[{i}][start + i];" for i in program.loads),
        *_arithmetic(program),
        "double term;",
        *(
            f"convert({name}, term); own[{k}] = ieee_add(own[{k}], term);"
            for k, name in enumerate(program.terms)
        ),
    ]
    element = "\n        ".join(lines)
    body = f"""
    __shared__ double lanes[{count}][{LANES}];
    double own[{count}] = {{}};
    #pragma unroll 4
    for (int i = threadIdx.x; i < size; i += {LANES}) {{
        {element}
    }}
    const int lane = threadIdx.x;
    for (int k = 0; k < {count}; k++) lanes[k][lane] = own[k];
    for (int half = {LANES // 2}; half; half /= 2) {{
        __syncthreads();
        if (lane < half)
            for (int k = 0; k < {count}; k++)
                lanes[k][lane] = ieee_add(lanes[k][lane], lanes[k][lane + half]);
    }}
    if (lane == 0)
        for (int k = 0; k < {count}; k++) ((double *)row.out)[block * {count} + k] = lanes[k][0];"""
    return _source(_real(program.dtype), program.arrays, program.scalars, BLOCK, LANES, "", body)


@cache
def axis_sum_source(dtype: str) -> Source:
    """Writes the sums along an axis to `out`, in the order of `Backend.axis_sums`.

    The arrays are the source, and scratch space of half its size. The scalars are the axis's length, its
    stride, the number of sums, and how many of those a block makes. `size` counts blocks.
    """
    body = f"""
    const Index length = row.h[0], stride = row.h[1], first = block * (Index)row.h[3];
    const Index width = min((Index)row.h[3], (Index)row.h[2] - first);
    real *scratch = row.a[1] + first * (length / 2);
    // Neighbouring threads read neighbouring addresses, whichever way the axis runs.
    const bool along = stride == 1;
    const Index next = along ? 1 : width;
    auto given = [&](Index sum, Index i) {{
        sum += first;
        return row.a[0][(along ? sum * length : sum / stride * length * stride + sum % stride) + i * stride];
    }};
    auto own = [&](Index sum) {{ return scratch + (along ? sum * (length / 2) : sum); }};
    for (Index left = length; left > 1; left /= 2) {{
        const Index half = left / 2;
        for (Index k = threadIdx.x; k < half * width; k += {_THREADS}) {{
            const Index sum = along ? k / half : k % width, i = along ? k % half : k / width;
            auto term = [&](Index j) {{ return left == length ? given(sum, j) : own(sum)[j * next]; }};
            real folded = ieee_add(term(i), term(i + half));
            if (i == 0 && left % 2) folded = ieee_add(folded, term(left - 1));
            own(sum)[i * next] = folded;
        }}
        __syncthreads();
    }}
    for (Index sum = threadIdx.x; sum < width; sum += {_THREADS})
        ((real *)row.out)[first + sum] = length > 1 ? *own(sum) : given(sum, 0);"""
    return _source(_real(dtype), 2, 4, 1, _THREADS, "", body)


def kernel_source(program: Program) -> Source:
    return terms_source(program) if program.terms else update_source(program)


@cache
def copy_source() -> Source:
    """Copies bytes to `out`. Either side may be pinned host memory."""
    body = f"""
    const char *from = row.a[0] + start;
    char *to = (char *)row.out + start;
    const int packed = ((Index)from | (Index)to) % 16 ? 0 : size / 16;
    for (int i = threadIdx.x; i < packed; i += {_THREADS}) ((uint4 *)to)[i] = ((const uint4 *)from)[i];
    for (int i = packed * 16 + threadIdx.x; i < size; i += {_THREADS}) to[i] = from[i];"""
    return _source("char", 1, 0, _BLOCK_BYTES, _THREADS, "", body)
