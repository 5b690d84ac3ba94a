"""The names of a model's tensors, which are the same whether or not it is wrapped."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.nn.parallel import DataParallel, DistributedDataParallel

from gradwire.errors import Invalid
from gradwire.spelling import WRAPPERS


def modules_of(model: torch.nn.Module, prefix: str = "") -> Iterator[tuple[str, torch.nn.Module]]:
    """Each module, with the start of its tensors' names. One that is used twice comes twice."""
    if not isinstance(model, torch.nn.Module):
        raise Invalid(f"the model is a torch.nn.Module, not a {type(model).__name__}")
    yield prefix, model
    is_parallel = isinstance(model, DataParallel | DistributedDataParallel)
    for name, child in model._modules.items():
        if child is not None:
            yield from modules_of(child, prefix if is_parallel or name in WRAPPERS else f"{prefix}{name}.")


def unwrapped_names(model: torch.nn.Module, names: Iterable[str]) -> Iterator[str]:
    """Those of the model's `state_dict`, without its wrappers."""
    for name in names:
        module: Any = model
        kept = []
        for part in name.split("."):
            is_parallel = isinstance(module, DataParallel | DistributedDataParallel)
            if part not in WRAPPERS and not (is_parallel and part == "module"):
                kept.append(part)
            module = getattr(module, "_modules", {}).get(part)
        yield ".".join(kept)


def parameter_names(model: torch.nn.Module | None) -> dict[int, str]:
    """By the parameter's id. A tied one has its first name."""
    names: dict[int, str] = {}
    for prefix, module in () if model is None else modules_of(model):
        for name, parameter in module._parameters.items():
            names.setdefault(id(parameter), prefix + name)
    return names
