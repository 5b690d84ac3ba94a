"""Records a function of elementwise NumPy arithmetic as straight-line code."""

from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

CONDITIONS = frozenset(("less", "less_equal", "equal", "bitwise_and", "bitwise_or", "invert"))
_NUMBERS = frozenset(("add", "subtract", "multiply", "divide", "negative", "absolute", "sqrt", "power"))

# Spelled out here because every target has its own idea of what these do with NaN.
_DERIVED: dict[str, Callable[..., Any]] = {
    "greater": lambda a, b: b < a,
    "greater_equal": lambda a, b: b <= a,
    "not_equal": lambda a, b: ~(a == b),
    "maximum": lambda a, b: np.where((b < a) | (a != a), a, b),
    "minimum": lambda a, b: np.where((a < b) | (a != a), a, b),
    "sign": lambda a: np.where(a > 0, 1, np.where(a < 0, -1, a)),
}

Recorded = dict[tuple[str, tuple[str, ...]], str]  # the target of each operation and its operands


class Line(NamedTuple):
    target: str
    operation: str  # a NumPy function's name, or "constant"
    operands: tuple[str, ...]


class Program(NamedTuple):
    """The work on one element: `x0`, `x1`, ... come from the arrays, and `h0`, `h1`, ... are the scalars."""

    dtype: str
    arrays: int
    scalars: int
    loads: tuple[int, ...]
    lines: tuple[Line, ...]
    stores: tuple[tuple[int, str], ...]
    finite: str
    terms: tuple[str, ...] = ()  # A program that has these adds them up, and stores nothing.


class Symbol(NDArrayOperatorsMixin):
    def __init__(self, name: str, lines: Recorded) -> None:
        self.name = name
        self.lines = lines

    def _record(self, operation: str, *operands: str) -> Symbol:
        return Symbol(self.lines.setdefault((operation, operands), f"t{len(self.lines)}"), self.lines)

    def _symbol(self, value: Any) -> Symbol:
        return value if isinstance(value, Symbol) else self._record("constant", repr(float(value)))

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        name = ufunc.__name__
        operands = [self._symbol(value) for value in inputs]
        if method != "__call__" or options or name not in (*CONDITIONS, *_NUMBERS, *_DERIVED):
            raise TypeError(f"a rule cannot use numpy.{name} this way")
        if name in _DERIVED:
            return _DERIVED[name](*operands)
        return self._record(name, *(operand.name for operand in operands))

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        if function is not np.where:
            raise TypeError(f"a rule cannot use numpy.{function.__name__}")
        return self._record("where", *(self._symbol(value).name for value in args))

    def __bool__(self) -> bool:
        raise TypeError("a rule cannot branch on a value; use numpy.where")


def trace(
    function: Callable[..., tuple[Mapping[int, Any], Any]], dtype: str, arrays: int, scalars: Sequence[str]
) -> Program:
    """`function(h, *arrays)` gives the values to store, by array, and whether they are finite."""
    recorded: Recorded = {}
    stores, finite = function(*_symbols(recorded, arrays, scalars))
    stored = tuple((i, value.name) for i, value in stores.items())
    loads, lines = _needed(recorded, arrays, {finite.name, *(name for _, name in stored)})
    return Program(dtype, arrays, len(scalars), loads, lines, stored, finite.name)


def trace_terms(
    function: Callable[..., Sequence[Any]], dtype: str, arrays: int, scalars: Sequence[str]
) -> Program:
    """`function(h, *arrays)` gives terms to add up."""
    recorded: Recorded = {}
    terms = tuple(term.name for term in function(*_symbols(recorded, arrays, scalars)))
    loads, lines = _needed(recorded, arrays, set(terms))
    return Program(dtype, arrays, len(scalars), loads, lines, (), "", terms)


def _symbols(recorded: Recorded, arrays: int, scalars: Sequence[str]) -> list[Any]:
    h = SimpleNamespace(**{name: Symbol(f"h{i}", recorded) for i, name in enumerate(scalars)})
    return [h, *(Symbol(f"x{i}", recorded) for i in range(arrays))]


def _needed(recorded: Recorded, arrays: int, results: set[str]) -> tuple[tuple[int, ...], tuple[Line, ...]]:
    """The arrays and the lines that the results depend on."""
    needed = set(results)
    lines = []
    for (operation, operands), target in reversed(recorded.items()):
        if target in needed:
            needed.update(operands)
            lines.append(Line(target, operation, operands))
    return tuple(i for i in range(arrays) if f"x{i}" in needed), tuple(reversed(lines))
