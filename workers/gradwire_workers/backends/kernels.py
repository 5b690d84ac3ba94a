"""What every backend runs around a rule: clipping, noise and decay before it, the finite check after it."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial, reduce
from operator import and_
from typing import Any

import numpy as np

from gradwire_workers.backends.trace import Program, trace
from gradwire_workers.backends.update import Array, Update
from gradwire_workers.rules import Rule
from gradwire_workers.rules.stages import Fused, Value

Function = Callable[..., tuple[Value, ...]]


class Kernel:
    """An elementwise function over arrays of one dtype, to be called as it is or compiled from `program`."""

    def __init__(self, function: Function, dtype: np.dtype, arrays: int, scalars: Sequence[str]) -> None:
        self._function = function
        self._tiny = float(np.finfo(dtype).tiny)
        self._largest = float(np.finfo(dtype).max)
        self.scalars = (*scalars, "limit")
        self.program = trace(self, dtype.name, arrays, self.scalars)

    def __call__(self, h: Any, *arrays: Value) -> tuple[dict[int, Value], Value]:
        """The new values of the arrays that change, and whether they are finite."""
        stores = {}
        checks = []
        for index, (old, new) in enumerate(zip(arrays, self._function(h, *arrays), strict=True)):
            if new is not old:
                size = abs(new)
                # Subnormals are slow on many CPUs, and momentum decays into them under zero gradients.
                stores[index] = np.where(size < self._tiny, 0, new)
                checks.append(size <= (self._largest if index else np.minimum(h.limit, self._largest)))
        return stores, reduce(and_, checks)


Job = tuple[Kernel, tuple[Array, ...], tuple[float, ...]]

_by_form: dict[tuple[object, ...], Kernel] = {}
_by_program: dict[Program, Kernel] = {}


def _remember(form: tuple[object, ...], kernel: Kernel) -> Kernel:
    """Forms that trace to the same program share one kernel, and so one compilation and one launch."""
    return _by_form.setdefault(form, _by_program.setdefault(kernel.program, kernel))


def _wrapped(
    rule: Rule, clipped: bool, scaled: bool, noisy: bool, h: Any, p: Value, gradient: Value, *rest: Value
) -> tuple[Value, ...]:
    noise, state = (rest[:1], rest[1:]) if noisy else ((), rest)
    g = gradient
    if clipped:
        g = np.minimum(np.maximum(g, -h.clip_value), h.clip_value)
    if scaled:
        g = g * h.clip_scale
    if noisy:
        g = g + noise[0]
    if rule.maximize:
        g = -g
    p, *new_state = rule.update(h, *rule.decay(h, p, g), *state)
    return p, gradient, *noise, *new_state


def first_kernel(update: Update) -> Kernel:
    """The rule's `update` inside its wrapper, which is all that an elementwise rule needs."""
    rule = update.rule
    p = update.parameter
    noisy = update.noise is not None
    form = (rule.form, p.itemsize, update.clip_value is not None, update.scale is not None, noisy)
    kernel = _by_form.get(form)
    if kernel is None:
        names = (*rule.scalar_names, "clip_value", "clip_scale")
        arrays = 2 + noisy + len(update.state)
        kernel = _remember(form, Kernel(partial(_wrapped, rule, *form[2:]), p.dtype, arrays, names))
    return kernel


def first_jobs(updates: Iterable[Update]) -> Iterator[Job]:
    """The first job of each update.

    Neighbouring updates are mostly of one session. They then reuse the kernel and the tuple of scalars.
    """
    last: Update | None = None
    for update in updates:
        p = update.parameter
        noise = update.noise
        alike = (
            last is not None
            and update.rule is last.rule
            and update.scale == last.scale
            and update.clip_value == last.clip_value
            and noise is last.noise
            and p.dtype is last.parameter.dtype
        )
        if not alike:
            kernel = first_kernel(update)
        if not (alike and last and update.scalars is last.scalars and update.limit == last.limit):
            last = update
            scalars = (*update.scalars, update.clip_value or 0.0, update.scale or 0.0, update.limit)
        given = (p, update.gradient) if noise is None else (p, update.gradient, noise)
        yield kernel, given + update.state, scalars


def later_job(update: Update, stage: Fused) -> Job:
    rule = update.rule
    first = stage.arrays[0]
    form = (rule.form, first.itemsize, stage.function.__qualname__, *stage.scalars)
    kernel = _by_form.get(form)
    if kernel is None:
        names = (*rule.scalar_names, *stage.scalars)
        kernel = _remember(form, Kernel(stage.function, first.dtype, len(stage.arrays), names))
    limit = update.limit if first is update.parameter else math.inf
    return kernel, stage.arrays, (*update.scalars, *stage.scalars.values(), limit)
