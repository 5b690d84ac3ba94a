"""Sending and loading a whole model, with its buffers and tied weights."""

import glob
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import torch

from gradwire import spelling
from gradwire._array_bodies import as_array
from gradwire._bodies import Frozen
from gradwire.dtypes import Tensor
from gradwire.errors import Invalid
from gradwire.torch._arrays import place_of, shape_of, to_array, to_tensor
from gradwire.torch._names import unwrapped_names


def _state_of(model: torch.nn.Module) -> dict[str, tuple[str, torch.Tensor]]:
    """The tensors of the model's `state_dict` by their unwrapped names, each with its name there."""
    if not isinstance(model, torch.nn.Module):
        raise Invalid(f"the model is a torch.nn.Module, not a {type(model).__name__}")
    state = {
        name: each
        for name, each in model.state_dict(keep_vars=True).items()
        if isinstance(each, torch.Tensor)
    }
    return dict(zip(unwrapped_names(model, state), state.items(), strict=True))


def _distinct(model: torch.nn.Module) -> list[tuple[list[str], torch.Tensor]]:
    """Each of those tensors once, with all its names."""
    found: dict[Hashable, tuple[list[str], torch.Tensor]] = {}
    for name, (_, tensor) in _state_of(model).items():
        found.setdefault(place_of(tensor), ([], tensor))[0].append(name)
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

    A tied weight may come under any of its names, and any name with or without the prefixes of wrappers.
    Unless `strict`, some of the model's tensors may be absent.
    """
    if not isinstance(parameters, Mapping):
        raise Invalid(f"parameters are a mapping of name to array, not a {type(parameters).__name__}")
    state = _state_of(model)
    arrays = {name: as_array(name, value) for name, value in parameters.items()}
    parameters = spelling.respelled(arrays, spelling.speller(state, {}))
    loaded: dict[str, torch.Tensor] = {}
    for names, tensor in _distinct(model):
        given = [parameters[name] for name in names if name in parameters]
        if not given:
            if strict:
                raise Invalid(f"the model's {names[0]!r} is not given; strict=False loads the rest")
            continue
        # A quantization observer's buffer gets its shape from the first batch, or from what it loads.
        is_unsized = not isinstance(tensor, torch.nn.Parameter) and tensor.numel() <= 1
        if (
            given[0].shape != (tensor.shape if np.iscomplexobj(given[0]) else shape_of(tensor))
            and not is_unsized
        ):
            raise Invalid(
                f"{names[0]!r} has shape {list(given[0].shape)}, and {list(shape_of(tensor))} in the model"
            )
        if not all(np.array_equal(given[0], other) for other in given[1:]):
            raise Invalid(f"{' and '.join(map(repr, names))} are tied in the model, but their values differ")
        loaded |= dict.fromkeys(names, to_tensor(given[0], tensor))
    if unknown := parameters.keys() - loaded.keys():
        raise Invalid(f"the model has no tensor {min(unknown)!r}")
    # Modules read their version from the metadata, and would otherwise look for the names of an old format.
    whole = model.state_dict()
    whole.update({state[name][0]: tensor for name, tensor in loaded.items()})
    model.load_state_dict(whole, strict=False)
