"""Sending and loading a whole model, with its buffers and tied weights."""

import glob
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import torch

from gradwire._bodies import Frozen
from gradwire.dtypes import Tensor
from gradwire.errors import Invalid
from gradwire.torch._arrays import shape_of, to_array, to_tensor


def _distinct(model: torch.nn.Module) -> list[tuple[list[str], torch.Tensor]]:
    """Each tensor of the model's `state_dict` once, with all its names."""
    if not isinstance(model, torch.nn.Module):
        raise Invalid(f"the model is a torch.nn.Module, not a {type(model).__name__}")
    found: dict[Hashable, tuple[list[str], torch.Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(tensor, torch.Tensor):
            place = (tensor.device, tensor.data_ptr() or id(tensor), tensor.dtype, tensor.shape)
            found.setdefault((*place, tensor.stride()), ([], tensor))[0].append(name)
    return list(found.values())


def tensors_of(model: torch.nn.Module) -> dict[str, Tensor]:
    """Copies of a model's parameters and buffers, by name. Tied weights appear once, under the first name."""
    return {
        names[0]: to_array(tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format))
        for names, tensor in _distinct(model)
    }


def buffers_of(model: torch.nn.Module) -> list[str]:
    """The `buffers` setting for a session of `tensors_of(model)`: all that it does not train.

    `Client.create` moves the frozen weights among them to the `frozen` setting.
    """
    buffers = [
        glob.escape(names[0])
        for names, tensor in _distinct(model)
        if not isinstance(tensor, torch.nn.Parameter)
    ]
    return [*buffers, *map(Frozen, frozen_of(model))]


def frozen_of(model: torch.nn.Module) -> list[str]:
    """The `frozen` setting for a session of `tensors_of(model)`: the parameters that need no gradient."""
    return [
        glob.escape(names[0])
        for names, tensor in _distinct(model)
        if isinstance(tensor, torch.nn.Parameter) and not tensor.requires_grad
    ]


def load(model: torch.nn.Module, parameters: Mapping[str, Any], *, strict: bool = True) -> None:
    """Copies `parameters` into a model, which keeps its devices and dtypes, or changes nothing and raises.

    A tied weight may come under any of its names. Unless `strict`, some of the model's tensors may be absent.
    """
    if not isinstance(parameters, Mapping):
        raise Invalid(f"parameters are a mapping of name to array, not a {type(parameters).__name__}")
    loaded: dict[str, torch.Tensor] = {}
    for names, tensor in _distinct(model):
        given = [np.asarray(parameters[name]) for name in names if name in parameters]
        if not given:
            if strict:
                raise Invalid(f"the model's {names[0]!r} is not given; strict=False loads the rest")
            continue
        if given[0].shape != shape_of(tensor):
            raise Invalid(
                f"{names[0]!r} has shape {list(given[0].shape)}, and {list(shape_of(tensor))} in the model"
            )
        if not all(np.array_equal(given[0], other) for other in given[1:]):
            raise Invalid(f"{' and '.join(map(repr, names))} are tied in the model, but their values differ")
        loaded |= dict.fromkeys(names, to_tensor(given[0], tensor))
    if unknown := parameters.keys() - loaded.keys():
        raise Invalid(f"the model has no tensor {min(unknown)!r}")
    model.load_state_dict(loaded, strict=False)
