"""A model's buffers, beside a host copy of what the session holds of them."""

from collections.abc import Mapping
from typing import Any

import torch

from gradwire.dtypes import Tensor
from gradwire.torch._arrays import is_same, to_array, to_tensor
from gradwire.torch._names import modules_of


class Buffers:
    """With no model there are none. Each is looked up when it is used, since a module may replace it."""

    def __init__(self, model: torch.nn.Module | None) -> None:
        self._places: dict[str, tuple[torch.nn.Module, str]] = {}
        self._with_extra_state: dict[str, torch.nn.Module] = {}
        self._stored: dict[str, Tensor] = {}
        self._displaced: dict[str, Tensor] = {}
        seen = set()
        for prefix, module in () if model is None else modules_of(model):
            if module in seen:
                continue
            seen.add(module)
            for name in module._buffers:
                if name not in module._non_persistent_buffers_set:
                    self._places[prefix + name] = (module, name)
            if type(module).get_extra_state is not torch.nn.Module.get_extra_state:
                self._with_extra_state[prefix] = module
        self.names = list(self._places)

    def arrays(self) -> dict[str, Tensor]:
        tensors = {name: module._buffers[own] for name, (module, own) in self._places.items()}
        # Copies, since torch can no longer resize a tensor that NumPy has had a view of.
        return {
            name: to_array(tensor.detach().to("cpu", copy=True))
            for name, tensor in tensors.items()
            if tensor is not None
        }

    def changed(self) -> dict[str, Tensor]:
        stored = self._stored
        return {
            n: array for n, array in self.arrays().items() if n not in stored or not is_same(array, stored[n])
        }

    def recast(self, changed: Mapping[str, Tensor]) -> bool:
        """Whether the session lacks one of these, or has it in another shape or dtype."""
        for name, array in changed.items():
            stored = self._stored.get(name)
            if stored is None or stored.shape != array.shape or stored.dtype != array.dtype:
                return True
        return False

    def remember(self, arrays: Mapping[str, Tensor]) -> None:
        """Notes that the session holds `arrays`, which nothing else may write to."""
        self._stored.update(arrays)

    def take(self, arrays: Mapping[str, Tensor]) -> None:
        """Writes the session's values into the model."""
        self._displaced = {name: array for name, array in self.arrays().items() if name in arrays}
        self._write(arrays)
        # Copies, since views would keep the whole reply in memory.
        self.remember({name: array.copy() for name, array in arrays.items()})

    def put_back(self) -> None:
        """Undoes `take`, but for buffers that the script has loaded since."""
        changed = self.changed()
        self._write({name: array for name, array in self._displaced.items() if name not in changed})

    def unstored(self) -> dict[str, Any]:
        """All the model's state that is neither a parameter nor in the session. Each rank has its own."""
        extra = {prefix: module.get_extra_state() for prefix, module in self._with_extra_state.items()}
        return {"buffers": self.changed(), "extra": extra}

    def restore(self, unstored: Mapping[str, Any]) -> None:
        self._write({name: array for name, array in unstored["buffers"].items() if name in self._places})
        for prefix in unstored["extra"].keys() & self._with_extra_state.keys():
            self._with_extra_state[prefix].set_extra_state(unstored["extra"][prefix])

    def _write(self, arrays: Mapping[str, Tensor]) -> None:
        for name, array in arrays.items():
            module, own = self._places[name]
            buffer = module._buffers[own]
            value = to_tensor(array, torch.empty(0) if buffer is None else buffer)
            if buffer is None:
                module._buffers[own] = value.clone()
            elif buffer.shape == value.shape:
                buffer.detach().copy_(value)
            else:  # A quantization observer gets its shape from the first batch.
                buffer.resize_(value.shape).copy_(value)
