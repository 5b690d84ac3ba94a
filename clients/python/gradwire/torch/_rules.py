"""From a torch optimizer's class and groups to a session's settings."""

import fnmatch
import glob
import inspect
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import optim

from gradwire.errors import Conflict, Invalid
from gradwire.torch.server_rule import ServerRule, class_of, setting_names

type Group = dict[str, Any]

_NAMES = "Adadelta Adafactor Adagrad Adam Adamax AdamW ASGD Muon NAdam RAdam RMSprop Rprop SGD SparseAdam"
_CLASSES = tuple(getattr(optim, name) for name in _NAMES.split())
_OPTION_NAMES = """
    lr weight_decay decoupled_weight_decay maximize eps betas amsgrad rho alpha momentum dampening nesterov
    centered lr_decay initial_accumulator_value lambd t0 momentum_decay etas step_sizes beta2_decay d
    ns_coefficients ns_steps adjust_lr_fn"""
_OPTIONS = frozenset(_OPTION_NAMES.split())
_ROUNDING = 1e-12
_NOT_ARITHMETIC = {"params", "foreach", "fused", "capturable", "differentiable"}


def torch_class(optimizer: object) -> type[optim.Optimizer]:
    """The class of torch.optim whose arithmetic `optimizer` has, if the service has it too."""
    kind = type(optimizer)
    bases = (*_CLASSES, ServerRule)
    base: type[optim.Optimizer] | None = next((base for base in kind.__mro__ if base in bases), None)
    if base is None or not isinstance(optimizer, optim.Optimizer):
        known = ", ".join(known.__name__ for known in _CLASSES)
        raise Invalid(
            f"{kind.__name__} cannot run remotely; these classes of torch.optim can: {known}. "
            "gradwire.torch.ServerRule names any of the server's rules"
        )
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
    return class_of(optimizer.defaults["rule"]) if base is ServerRule else base


def moves_only_rows(kind: type[optim.Optimizer], group: Group) -> bool:
    """Whether torch leaves alone the rows that a sparse gradient omits. Momentum and decay move them."""
    sparse = kind in (optim.SGD, optim.Adagrad, optim.SparseAdam)
    return sparse and not (group.get("momentum") or group.get("weight_decay"))


def _plain(value: Any) -> Any:
    if type(value) in (float, bool):
        return value
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        value = value.squeeze().tolist()
    return tuple(map(_plain, value)) if isinstance(value, list | tuple) else value


def _group(names: Iterable[str], values: Mapping[str, Any]) -> Group:
    return {"match": list(map(glob.escape, names)), "optimizer": values}


def stored_groups(settings: Mapping[str, Any], names: Iterable[str]) -> list[Group]:
    """`names` in the groups that a session's `settings` put them in, with every value spelled out."""
    rest = list(names)
    found = []
    for group in settings["groups"] or ():
        own = set(group["match"])
        own.update(*(fnmatch.filter(rest, pattern) for pattern in own if glob.has_magic(pattern)))
        found.append(_group(filter(own.__contains__, rest), settings["optimizer"] | group["optimizer"]))
        rest = [name for name in rest if name not in own]
    return [group for group in (_group(rest, settings["optimizer"]), *found) if group["match"]]


def stored_settings(settings: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """A session's `optimizer`, and its `groups` for these tensors alone."""
    groups = [
        group for group in stored_groups(settings, names) if group["optimizer"] is not settings["optimizer"]
    ]
    return {"optimizer": settings["optimizer"], "groups": groups}


class Hyperparameters:
    """The groups' hyperparameters, beside those that the session holds. `names` are each group's tensors."""

    def __init__(
        self, kind: type[optim.Optimizer], optimizer: optim.Optimizer, names: Sequence[Sequence[str]]
    ) -> None:
        self._rule = {"name": kind.__name__.lower(), "preset": "torch"}
        self._names = names
        options = inspect.signature(kind).parameters
        keys = options.keys() & _OPTIONS
        self._newer = {name: options[name].default for name in options.keys() - _OPTIONS - _NOT_ARITHMETIC}
        self._fixed = {}
        if issubclass(kind, ServerRule):
            self._rule["preset"] = optimizer.defaults["preset"]
            keys = setting_names(optimizer)
            self._newer = {}
        if kind is optim.Adagrad:  # which reads this one from its defaults, whatever a group says
            start = "initial_accumulator_value"
            keys.remove(start)
            self._fixed[start] = _plain(optimizer.defaults[start])
        self._keys = sorted(keys)
        self._held: list[list[tuple[list[str], dict[str, Any]]]] = []
        self._ungrouped = False

    def _values(self, group: Group) -> dict[str, Any]:
        for option, default in self._newer.items():
            if group.get(option, default) != default:
                raise Invalid(f"the service does not have torch's option {option}; leave it at {default!r}")
        values = {key: _plain(group[key]) for key in self._keys} | self._fixed
        lr = values["lr"]
        if isinstance(lr, float) and -_ROUNDING < lr < 0:  # LinearLR can round to just below its final 0.
            values["lr"] = 0.0
        return values

    def settings(self, groups: Sequence[Group]) -> dict[str, Any]:
        """The first group is the session's `optimizer`. Every other spells out all its values."""
        return {"optimizer": self._rule | self._values(groups[0]), "groups": self.groups(groups, 1)}

    def groups(self, groups: Sequence[Group], start: int, only: Container[str] | None = None) -> list[Group]:
        """The `groups` setting for those from `start` on, or for `only` some of their tensors."""
        chosen = ([name for name in own if only is None or name in only] for own in self._names[start:])
        pairs = zip(chosen, groups[start:], strict=True)
        return [_group(names, self._values(group)) for names, group in pairs if names]

    def note_stored(self, settings: Mapping[str, Any]) -> None:
        """Notes the session's `settings`. Another script may have made them, with other groups."""
        stored = [stored_groups(settings, names) for names in self._names]
        for values in (group["optimizer"] for groups in stored for group in groups):
            if any(values.get(key) != ours for key, ours in self._rule.items()):
                raise Conflict(
                    f"the session runs {values['name']} with the preset {values.get('preset')}, "
                    f"and not {self._rule['preset']}'s {self._rule['name']}"
                )
        self._held = [
            [(each["match"], {key: _plain(v) for key, v in each["optimizer"].items()}) for each in groups]
            for groups in stored
        ]
        # Whether some of the first group's tensors are in none of the session's groups.
        self._ungrouped = bool(stored[0]) and stored[0][0]["optimizer"] is settings["optimizer"]

    def overrides(self, groups: Sequence[Group]) -> dict[str, Any]:
        """The fields that give one step the groups' present values."""
        shared: dict[str, Any] = {}
        others = []
        for index, (group, parts) in enumerate(zip(groups, self._held, strict=True)):
            now = self._values(group)
            for part, (match, held) in enumerate(parts):
                # The step's `optimizer` may reach other groups' tensors, so those restate its keys.
                changed = {key: new for key, new in now.items() if key in shared or new != held.get(key, ...)}
                if index == part == 0 and self._ungrouped:
                    shared = changed
                elif changed:
                    others.append({"match": match, "optimizer": changed})
        return {"optimizer": shared or None, "groups": others or None}
