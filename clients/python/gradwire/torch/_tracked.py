"""What a mark holds of one process, beside the session's weights and optimizer state."""

import random
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer

from gradwire import _marks, _trees
from gradwire.dtypes import Tensor
from gradwire.errors import Conflict, Invalid
from gradwire.torch._arrays import to_array, to_tensor
from gradwire.torch._sync import SessionSync

_STRUCTURE = ("params", "param_names")


class TorchTypes(_trees.Foreign):
    def simplified(self, value: Any) -> Any | None:
        if isinstance(value, torch.dtype | torch.device):
            return [type(value).__name__, str(value)]
        if not isinstance(value, torch.Tensor):
            return None
        if value.is_sparse:
            return ["sparse", value._indices(), value._values(), list(value.shape)]
        return ["tensor", to_array(value), value.is_complex(), str(value.device)]

    def restored(self, simplified: Any) -> Any:
        match simplified:
            case ["dtype", name]:
                return getattr(torch, name.removeprefix("torch."))
            case ["device", name]:
                return torch.device(name)
            case ["sparse", indices, values, shape]:
                return torch.sparse_coo_tensor(indices, values, shape, check_invariants=True)
            case ["tensor", array, is_complex, device]:
                return to_tensor(array, torch.tensor(1j if is_complex else 1)).to(device)
        return super().restored(simplified)


def generators() -> dict[str, Any]:
    on_gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []  # type: ignore[no-untyped-call]
    return _marks.generators() | {"torch": torch.get_rng_state(), "cuda": on_gpus}


def set_generators(states: Mapping[str, Any]) -> None:
    _marks.set_generators(states)
    torch.set_rng_state(states["torch"])
    torch.cuda.set_rng_state_all(states["cuda"][: torch.cuda.device_count()])


def _state_of(name: str, tracked: Any) -> Any:
    if isinstance(tracked, torch.Generator):
        return tracked.get_state()
    if isinstance(tracked, np.random.Generator):
        return tracked.bit_generator.state
    if isinstance(tracked, random.Random):
        return tracked.getstate()
    if not (hasattr(tracked, "state_dict") and hasattr(tracked, "load_state_dict")):
        raise Invalid(
            f"{name} is a {type(tracked).__name__}; track takes random generators, and objects with "
            "state_dict and load_state_dict. For a DataLoader, use torchdata's StatefulDataLoader"
        )
    return tracked.state_dict()


def _set_state(tracked: Any, state: Any) -> None:
    if isinstance(tracked, torch.Generator):
        tracked.set_state(state)
    elif isinstance(tracked, np.random.Generator):
        tracked.bit_generator.state = state
    elif isinstance(tracked, random.Random):
        tracked.setstate(state)
    else:
        tracked.load_state_dict(state)


def capture(
    optimizer: Optimizer, sync: SessionSync, objects: Mapping[str, Any], with_gradients: bool
) -> Tensor:
    parameters = sync.weights.parameters if with_gradients else {}
    state = {
        "groups": [
            {k: v for k, v in group.items() if k not in _STRUCTURE} for group in optimizer.param_groups
        ],
        "sizes": [len(group["params"]) for group in optimizer.param_groups],
        "tracked": {name: _state_of(name, tracked) for name, tracked in objects.items()},
        "gradients": {name: p.grad for name, p in parameters.items() if p.grad is not None},
        "model": sync.buffers.unstored(),
        "generators": generators(),
    }
    return _trees.pack(state, TorchTypes())


def opened(packed: Tensor, optimizer: Optimizer) -> dict[str, Any]:
    """What `capture` made, once it is known to fit the optimizer."""
    state: dict[str, Any] = _trees.unpack(packed, TorchTypes())
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    if state["sizes"] != sizes:
        raise Conflict(
            f"at the mark the optimizer's groups had {state['sizes']} parameters, and now they have {sizes}; "
            "give it the same groups before track(). optimizer.iterations tells how far the run had come"
        )
    return state


def restore(
    state: Mapping[str, Any], optimizer: Optimizer, sync: SessionSync, objects: Mapping[str, Any]
) -> None:
    if differing := objects.keys() ^ state["tracked"].keys():
        warnings.warn(
            f"{sorted(differing)} is tracked in only one of the two runs, and is not restored", stacklevel=4
        )
    for name, tracked in objects.items():
        if name in state["tracked"]:
            _set_state(tracked, state["tracked"][name])
    # These come after the objects, since loading one may change the rates, or draw from a generator.
    for group, saved in zip(optimizer.param_groups, state["groups"], strict=True):
        group.update(saved)
    for name, gradient in state["gradients"].items():
        sync.weights.parameters[name].grad = gradient
    sync.buffers.restore(state["model"])
    set_generators(state["generators"])
