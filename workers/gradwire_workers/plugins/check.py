"""Checks that a rule keeps the promises that durability rests on. Its formula is its author's to test."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from gradwire.errors import Invalid
from gradwire_workers.backends import Backend, select
from gradwire_workers.backends.cpu.numpy_backend import NumpyBackend
from gradwire_workers.backends.kernels import Kernel
from gradwire_workers.plugins.trial import Trial
from gradwire_workers.rules import Rule
from gradwire_workers.rules.guarded import guarded
from gradwire_workers.rules.registry import catalog_entry, resolve_as

_STEPS = 12


class CheckFailed(AssertionError):
    """Names the settings under which a rule failed, and what to change."""


class _Watching(NumpyBackend):
    def __init__(self) -> None:
        super().__init__()
        self.operations: set[str] = set()

    def _kernel_loop(self, kernel: Kernel) -> Callable[..., bool]:
        self.operations.update(line.operation for line in kernel.program.lines)
        return super()._kernel_loop(kernel)


def check_rule(kind: type[Rule], *settings: Mapping[str, Any], devices: Sequence[str] | None = None) -> None:
    """Raises `CheckFailed` unless the rule is fit to be a plug-in.

    It tries every preset, each of the rule's own switches, and any further `settings`. It compares NumPy
    with the `devices`: by default Numba, and the GPU if there is one.
    """
    backends = [select(device, wait=True) for device in devices] if devices is not None else _compilers()
    tried: Mapping[str, Any] = {}
    try:
        for name in kind.names:
            json.dumps(catalog_entry(kind, name), allow_nan=False)
            for tried in [*({"preset": preset} for preset in name.presets), *settings]:
                rule = resolve_as(guarded(kind), name, tried)
                _check_descent(rule)
                _check(rule, backends)
            default = resolve_as(guarded(kind), name, {})
            for tried in _switches(default):
                _check(default.changed(tried), backends)
    except Exception as error:
        cause = str(error) if isinstance(error, CheckFailed | Invalid) else f"{type(error).__name__}: {error}"
        raise CheckFailed(f"{kind.__name__} with {dict(tried)}: {cause}") from error


def _compilers() -> list[Backend]:
    found = [select("numba", wait=True)]
    with suppress(Invalid):
        found.append(select("cuda", wait=True))
    return found


def _switches(rule: Rule) -> Iterator[dict[str, Any]]:
    for name, value in rule:
        if isinstance(value, bool) and name not in Rule.model_fields:
            with suppress(Invalid):
                rule.changed({name: not value})
                yield {name: not value}


def _check(rule: Rule, backends: Sequence[Backend]) -> None:
    numpy = _Watching()
    start = Trial.start(rule, np.float32)
    _check_restart(rule, start, numpy)
    if rule.exact and "power" in numpy.operations:
        raise CheckFailed("the bits of ** depend on the backend; write x * x, or make `exact` false")
    _check_numbers(rule, start, numpy)
    if rule.is_cautious:
        _check_caution(rule, numpy)
    try:
        start.after(2, rule, numpy, gradient_scale=0)
    except FloatingPointError:
        raise CheckFailed("a gradient of zeros gives NaN or infinity; add an ε to what divides") from None
    for dtype in (np.float32, np.float64):
        _check_backends(rule, Trial.start(rule, dtype), backends)


def _anew(rule: Rule) -> Rule:
    """The rule as another process would have it: from its stored settings, and with no kernel traced."""
    kind: type[Rule] = type(type(rule).__name__, (type(rule),), {"__module__": __name__})
    return kind.parse(json.loads(rule.key))


def _check_descent(rule: Rule) -> None:
    start = Trial.start(rule, np.float64)
    if not rule.maximize and not start.after(_STEPS, rule, NumpyBackend()).loss < start.loss:
        raise CheckFailed(f"{_STEPS} steps do not lower a quadratic loss; look at the step's sign and rate")


def _check_restart(rule: Rule, start: Trial, numpy: Backend) -> None:
    half = start.after(_STEPS // 2, rule, numpy)
    unbroken = half.after(_STEPS // 2, rule, numpy)
    if half.after(_STEPS // 2, _anew(rule), numpy).bits != unbroken.bits:
        raise CheckFailed(
            "a restarted run ends with other bits; draw no random numbers, and keep all that "
            "changes in `state` or `memory`"
        )


def _check_numbers(rule: Rule, start: Trial, numpy: Backend) -> None:
    """Settings of one form share a kernel, so a number that is traced into it would reach other sessions."""
    start.after(3, rule, numpy)
    for name, value in rule:
        for other in _near(value):
            with suppress(Invalid, FloatingPointError):
                near = rule.changed({name: other})
                if start.after(3, near, numpy).bits != start.after(3, _anew(near), numpy).bits:
                    raise CheckFailed(
                        f"a traced function reads the number `self.{name}`; "
                        "return it from `scalars`, and read it from `h`"
                    )


def _near(value: object) -> list[object]:
    """Other values for a setting, which are zero where it is."""
    if isinstance(value, tuple):
        return [(*value[:i], other, *value[i + 1 :]) for i, item in enumerate(value) for other in _near(item)]
    if type(value) is float and value:
        return [value * 0.75, value * 1e4]  # A slightly different ε would change no bit.
    return [value + 1] if type(value) is int and value else []


def _check_caution(rule: Rule, numpy: Backend) -> None:
    """Caution takes the step from a parameter of 0. Where that step descends, it must be the rule's own."""
    plain = rule.changed({"cautious": False, "weight_decay": 0})
    before = Trial.start(plain, np.float64).after(3, plain, numpy)
    cautious = before.after(1, plain.changed({"cautious": True}), numpy).arrays[0][0] - before.arrays[0][0]
    usual = before.after(1, plain, numpy).arrays[0][0] - before.arrays[0][0]
    moved = cautious != 0
    if not np.allclose(cautious[moved] * moved.mean(), usual[moved], rtol=1e-4, atol=1e-14):
        raise CheckFailed("its step reads the parameter, so it cannot be `Cautious`; derive it from `Rule`")


def _check_backends(rule: Rule, start: Trial, backends: Sequence[Backend]) -> None:
    expected = start.after(_STEPS, rule, NumpyBackend())
    for backend in backends:
        actual = start.after(_STEPS, rule, backend)
        if rule.exact and actual.bits != expected.bits:
            raise CheckFailed(f"{backend.name} and numpy give different bits; make `exact` false")
        if not np.allclose(actual.parameters, expected.parameters, rtol=1e-3, atol=0.1 * rule.lr):
            raise CheckFailed(f"{backend.name} and numpy give different parameters")
