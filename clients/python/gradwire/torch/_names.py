"""The names of a model's tensors, which are the same whether or not it is wrapped."""

from collections.abc import Iterator

import torch
from torch.nn.parallel import DataParallel, DistributedDataParallel

from gradwire.errors import Invalid

# The attributes under which torch.compile, activation checkpointing and FSDP hold what they wrap.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def modules_of(model: torch.nn.Module, prefix: str = "") -> Iterator[tuple[str, torch.nn.Module]]:
    """Each module, with the start of its tensors' names. One that is used twice comes twice."""
    if not isinstance(model, torch.nn.Module):
        raise Invalid(f"the model is a torch.nn.Module, not a {type(model).__name__}")
    yield prefix, model
    is_parallel = isinstance(model, DataParallel | DistributedDataParallel)
    for name, child in model._modules.items():
        if child is not None:
            yield from modules_of(child, prefix if is_parallel or name in _WRAPPED else f"{prefix}{name}.")


def parameter_names(model: torch.nn.Module | None) -> dict[int, str]:
    """By the parameter's id. A tied one has its first name."""
    names: dict[int, str] = {}
    for prefix, module in () if model is None else modules_of(model):
        for name, parameter in module._parameters.items():
            names.setdefault(id(parameter), prefix + name)
    return names
