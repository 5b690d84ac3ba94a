"""From updates and stages to jobs: a traced kernel, with the arrays and scalars to run it on."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial, reduce
from operator import and_
from typing import Any

import numpy as np

from gradwire_workers.backends.trace import Program, trace, trace_terms
from gradwire_workers.backends.update import Array, Update
from gradwire_workers.backends.wrapper import Wrapper
from gradwire_workers.rules import Rule
from gradwire_workers.rules.stages import Function, Fused, Sums, Traced, Value
from gradwire_workers.runtime.plugins import blamed

_WRAPPER_SCALARS = ("clip_value", "clip_scale", "average_share")


class Kernel:
    """An elementwise function over arrays of one dtype, to be called as it is or compiled from `program`."""

    def __init__(self, function: Function, dtype: np.dtype, arrays: int, scalars: Sequence[str]) -> None:
        self.function = function
        self._tiny = float(np.finfo(dtype).tiny)
        self._largest = float(np.finfo(dtype).max)
        self.scalars = (*scalars, "limit")
        self.program = self._trace(dtype.name, arrays)

    def _trace(self, dtype: str, arrays: int) -> Program:
        return trace(self, dtype, arrays, self.scalars)

    def __call__(self, h: Any, *arrays: Value) -> tuple[dict[int, Value], Value]:
        """The new values of the arrays that change, and whether they are finite."""
        stores = {}
        checks = []
        results = self.function(h, *arrays)
        if len(results) != len(arrays):
            raise TypeError("a rule's function must return one value for each array that it may change")
        for index, (old, new) in enumerate(zip(arrays, results, strict=True)):
            if new is not old:
                size = abs(new)
                # Subnormals are slow on many CPUs, and momentum decays into them under zero gradients.
                stores[index] = np.where(size < self._tiny, 0, new)
                checks.append(size <= (self._largest if index else np.minimum(h.limit, self._largest)))
        return stores, reduce(and_, checks)


class SumKernel(Kernel):
    """Its function gives terms to add up, and nothing to store."""

    def _trace(self, dtype: str, arrays: int) -> Program:
        return trace_terms(self.function, dtype, arrays, self.scalars)


Job = tuple[Kernel, tuple[Array, ...], tuple[float, ...]]

_by_form: dict[tuple[object, ...], Kernel] = {}
_by_program: dict[Program, Kernel] = {}


def _remember(form: tuple[object, ...], rule: Rule, kind: type[Kernel], *arguments: Any) -> Kernel:
    """Forms that trace to the same program share one kernel, and so one compilation and one launch."""
    with blamed(rule):
        kernel = kind(*arguments)
    return _by_form.setdefault(form, _by_program.setdefault(kernel.program, kernel))


def _switches(update: Update) -> tuple[bool, bool, bool]:
    return update.clip_value is not None, update.scale is not None, update.noise is not None


def _wrapped_arrays(update: Update, arrays: tuple[Array, ...], averaged: bool) -> tuple[Array, ...]:
    noise = update.noise
    given = (
        (update.parameter, update.gradient) if noise is None else (update.parameter, update.gradient, noise)
    )
    return (*given, *arrays, update.average) if averaged else given + arrays


def _wrapper_scalars(update: Update) -> tuple[float, ...]:
    return update.clip_value or 0.0, update.scale or 0.0, update.average_share, update.limit


def whole_kernel(update: Update) -> Kernel:
    """The rule's `update` inside its wrapper, which is all that a rule without stages needs."""
    rule = update.rule
    p = update.parameter
    averaged = update.average is not None
    form = (rule.form, p.itemsize, _switches(update), averaged)
    kernel = _by_form.get(form)
    if kernel is None:
        wrapper = Wrapper(*_switches(update), decayed=False, cautious=False, averaged=averaged)
        function = partial(wrapper.move, rule, rule.update)
        arrays = len(_wrapped_arrays(update, update.state, averaged))
        kernel = _remember(
            form, rule, Kernel, function, p.dtype, arrays, (*rule.scalar_names, *_WRAPPER_SCALARS)
        )
    return kernel


def whole_jobs(updates: Iterable[Update]) -> Iterator[Job]:
    """The one job of each update that has no stages.

    Neighbouring updates are mostly of one session. They then reuse the kernel and the tuple of scalars.
    """
    last: Update | None = None
    for update in updates:
        averaged = update.average is not None
        alike = (
            last is not None
            and update.rule is last.rule
            and update.scale == last.scale
            and update.clip_value == last.clip_value
            and update.average_share == last.average_share
            and (update.noise is None) == (last.noise is None)
            and update.parameter.dtype is last.parameter.dtype
        )
        if not alike:
            kernel = whole_kernel(update)
        if not (alike and last and update.scalars is last.scalars and update.limit == last.limit):
            last = update
            scalars = update.scalars + _wrapper_scalars(update)
        yield kernel, _wrapped_arrays(update, update.state, averaged), scalars


def _form(rule: Rule, stage: Traced, first: Array) -> tuple[object, ...]:
    # By its code, since two lambdas have one name.
    return rule.form, first.itemsize, type(stage), stage.function.__code__, len(stage.arrays), *stage.scalars


def wrapped_job(
    update: Update, stage: Traced, *, decayed: bool = False, cautious: bool = False, averaged: bool = False
) -> Job:
    """The job of a stage whose function takes the parameter and the gradient."""
    rule = update.rule
    wrapper = Wrapper(*_switches(update), decayed, cautious, averaged)
    arrays = _wrapped_arrays(update, stage.arrays, averaged)
    form = (*_form(rule, stage, update.parameter), wrapper)
    kernel = _by_form.get(form)
    if kernel is None:
        kind = SumKernel if isinstance(stage, Sums) else Kernel
        method = wrapper.terms if isinstance(stage, Sums) else wrapper.move
        function = partial(method, rule, stage.function)
        names = (*rule.scalar_names, *stage.scalars, *_WRAPPER_SCALARS)
        kernel = _remember(form, rule, kind, function, update.parameter.dtype, len(arrays), names)
    return kernel, arrays, (*update.scalars, *stage.scalars.values(), *_wrapper_scalars(update))


def bare_job(update: Update, stage: Fused) -> Job:
    rule = update.rule
    first = stage.arrays[0]
    form = _form(rule, stage, first)
    kernel = _by_form.get(form)
    if kernel is None:
        names = (*rule.scalar_names, *stage.scalars)
        kernel = _remember(form, rule, Kernel, stage.function, first.dtype, len(stage.arrays), names)
    limit = update.limit if first is update.parameter else math.inf
    return kernel, stage.arrays, (*update.scalars, *stage.scalars.values(), limit)
