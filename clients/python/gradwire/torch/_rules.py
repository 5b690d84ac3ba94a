"""From a torch optimizer's class and groups to a session's settings."""

import glob
import inspect
from collections.abc import Sequence
from operator import itemgetter
from typing import Any, TypeAlias

import torch
from torch import optim

from gradwire.errors import Invalid

Group: TypeAlias = dict[str, Any]

_CLASSES = (
    *(optim.Adadelta, optim.Adafactor, optim.Adagrad, optim.Adam, optim.Adamax, optim.AdamW, optim.ASGD),
    *(optim.Muon, optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop, optim.SGD, optim.SparseAdam),
)
_ROUNDING = 1e-12
_NOT_ARITHMETIC = {"params", "foreach", "fused", "capturable", "differentiable"}


def torch_class(optimizer: object) -> type[optim.Optimizer]:
    """The class of torch.optim whose arithmetic `optimizer` has, if the service has it too."""
    kind = type(optimizer)
    base = next((base for base in kind.__mro__ if base in _CLASSES), None)
    if base is None or not isinstance(optimizer, optim.Optimizer):
        known = ", ".join(known.__name__ for known in _CLASSES)
        raise Invalid(f"{kind.__name__} cannot run remotely; these classes of torch.optim can: {known}")
    # torch wraps `step` for its hooks, and a scheduler wraps it again. Any other wrapper may change the step.
    wrapper = vars(optimizer).get("step")
    stepper: Any = kind
    if inspect.unwrap(stepper.step) is not inspect.unwrap(base.step) or (
        wrapper and getattr(wrapper, "__wrapped__", None) is not stepper.step
    ):
        raise Invalid(
            f"this {kind.__name__} has a step of its own, which the service cannot run; "
            f"use {base.__name__} itself, with step hooks for the rest"
        )
    if optimizer.defaults.get("differentiable"):
        raise Invalid("autograd cannot follow a remote step; use differentiable=False")
    return base


def moves_only_rows(kind: type[optim.Optimizer], group: Group) -> bool:
    """Whether torch leaves alone the rows that a sparse gradient omits. Momentum and decay move them."""
    sparse = kind in (optim.SGD, optim.Adagrad, optim.SparseAdam)
    return sparse and not (group.get("momentum") or group.get("weight_decay"))


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    return value.item() if isinstance(value, torch.Tensor) else value


class Hyperparameters:
    """The groups' hyperparameters as the session holds them. `names` are each group's tensors."""

    def __init__(
        self, kind: type[optim.Optimizer], optimizer: optim.Optimizer, names: Sequence[Sequence[str]]
    ) -> None:
        self._rule = {"name": kind.__name__.lower(), "preset": "torch"}
        keys = inspect.signature(kind).parameters.keys() - _NOT_ARITHMETIC
        if kind is optim.Adagrad:  # which reads this one from its defaults, whatever a group says
            keys.remove(start := "initial_accumulator_value")
            self._rule[start] = optimizer.defaults[start]
        self._keys = sorted(keys)
        self._read = itemgetter(*self._keys)
        self._held = [_plain(self._read(group)) for group in optimizer.param_groups]
        self._matches = [list(map(glob.escape, own)) for own in names]

    def settings(self) -> dict[str, Any]:
        """The first group is the session's `optimizer`. Every other spells out all its values."""
        first, *rest = (dict(zip(self._keys, values, strict=True)) for values in self._held)
        groups = zip(self._matches[1:], rest, strict=True)
        return {
            "optimizer": self._rule | first,
            "groups": [{"match": match, "optimizer": values} for match, values in groups if match],
        }

    def overrides(self, groups: Sequence[Group]) -> dict[str, Any]:
        """The fields that give one step the groups' present values."""
        fields: dict[str, Any] = {}
        for index, (group, held) in enumerate(zip(groups, self._held, strict=True)):
            if (now := self._read(group)) == held or not self._matches[index]:
                continue
            values = zip(self._keys, _plain(now), held, strict=True)
            changed = {key: new for key, new, old in values if new != old}
            if -_ROUNDING < changed.get("lr", 0) < 0:  # where LinearLR should have reached 0
                changed["lr"] = 0.0
            if changed and index:
                fields.setdefault("groups", []).append({"match": self._matches[index], "optimizer": changed})
            elif changed:
                fields["optimizer"] = changed
        return fields
