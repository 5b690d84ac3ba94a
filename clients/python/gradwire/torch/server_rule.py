"""A torch optimizer that stands for any of the server's rules."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from gradwire.errors import Invalid

# Entries of `defaults` that are no hyperparameters. torch adds the last as it loads a state.
_NOT_SETTINGS = frozenset(("rule", "preset", "differentiable"))


class ServerRule(Optimizer):
    """Names a rule that torch lacks, such as "soap" or a plug-in's. It steps only once given to `remote`.

    `settings` and the groups have the rule's own names. `remote` fills in those that are left out.
    """

    def __init__(self, params: ParamsT, rule: str, *, preset: str | None = None, **settings: Any) -> None:
        if not isinstance(rule, str):
            raise Invalid(f'rule is a name such as "soap", not a {type(rule).__name__}')
        super().__init__(params, {"rule": rule.lower(), "preset": preset, **settings})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        raise Invalid(
            f"{self.defaults['rule']} runs only in the service; pass this optimizer to gradwire.torch.remote"
        )


@functools.cache
def class_of(rule: str) -> type[ServerRule]:
    """A class that has the rule's name, as each of torch's has."""
    return type(rule, (ServerRule,), {})


def setting_names(optimizer: Optimizer) -> set[str]:
    return optimizer.defaults.keys() - _NOT_SETTINGS


def require_same_rule(optimizer: Optimizer, groups: Sequence[Mapping[str, Any]]) -> None:
    if isinstance(optimizer, ServerRule):
        rule = optimizer.defaults["rule"]
        if any(group.get("rule") != rule for group in groups):
            raise Invalid(f"a group, or the state that is being loaded, is not of this ServerRule's {rule}")


def fill_defaults(optimizer: ServerRule, catalog: Sequence[Mapping[str, Any]]) -> None:
    """Gives the optimizer and its groups the preset's value of each setting that they lack."""
    rule = optimizer.defaults["rule"]
    offered = {entry["name"]: entry["presets"] for entry in catalog}
    if rule not in offered:
        raise Invalid(f"the server has no rule {rule!r}; it has {', '.join(offered)}")
    presets = offered[rule]
    preset = str(optimizer.defaults["preset"] or next(iter(presets))).lower()
    if preset not in presets:
        raise Invalid(f"{rule} has no preset {preset!r}; it has {', '.join(presets)}")
    require_same_rule(optimizer, optimizer.param_groups)
    for values in (optimizer.defaults, *optimizer.param_groups):
        values["preset"] = preset
        for name, value in presets[preset].items():
            if name not in ("name", "plugin"):
                values.setdefault(name, tuple(value) if isinstance(value, list) else value)
