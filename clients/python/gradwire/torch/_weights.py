"""An optimizer's parameters, beside a host copy of what the session last said that they are.

An edit through `p.data` leaves no trace in torch, so only comparing with that copy finds it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain

import torch

from gradwire.dtypes import Tensor
from gradwire.errors import Invalid
from gradwire.torch._arrays import shape_of, to_array, to_tensor
from gradwire.torch._rules import Group, moves_only_rows

_SMALL_BYTES = 1 << 14
_BLOCK = 1 << 18


@dataclass(slots=True)
class Gradients:
    """A step's gradients. Those in `rows` are sparse."""

    values: dict[str, Tensor] = field(default_factory=dict)
    rows: dict[str, Tensor] = field(default_factory=dict)


def _same(array: Tensor, other: Tensor) -> bool:
    if array.shape != other.shape or array.dtype != other.dtype:
        return False
    if array.nbytes <= _SMALL_BYTES:
        return array.tobytes() == other.tobytes()
    # As integers, since NumPy is slow on 16-bit floats; in blocks, to keep the temporary in the cache.
    bits = f"u{array.itemsize}"
    array, other = array.view(bits), other.view(bits)
    rows = max(1, _BLOCK * len(array) // array.size)
    return all((array[i : i + rows] == other[i : i + rows]).all() for i in range(0, len(array), rows))


def _names(groups: Sequence[Group]) -> list[list[str]]:
    """The names that the optimizer was given, or else the numbers that `state_dict` uses."""
    taken: set[str] = set()
    names: list[list[str]] = []
    for group in groups:
        names.append([])
        given = group.get("param_names", ())
        for index in range(len(group["params"])):
            name = given[index] if index < len(given) else str(len(taken))
            names[-1].append(f"{name}#{len(taken)}" if name in taken else name)
            taken.add(names[-1][-1])
    return names


class Weights:
    def __init__(self, groups: Sequence[Group]) -> None:
        self.names = _names(groups)
        self._ids = [list(map(id, group["params"])) for group in groups]
        self.parameters: dict[str, torch.Tensor] = dict(
            zip(chain(*self.names), chain(*(group["params"] for group in groups)), strict=True)
        )
        self._copies: dict[str, Tensor] = {}
        self._versions: dict[str, int] = {}
        owners: dict[tuple[torch.device, int], str] = {}
        for name, parameter in self.parameters.items():
            owner = owners.setdefault((parameter.device, parameter.data_ptr() or id(parameter)), name)
            if owner != name:
                raise Invalid(
                    f"parameters {owner!r} and {name!r} are the same memory, which torch would step twice; "
                    "tie weights by sharing one Parameter, and list it once, as model.parameters() does"
                )

    def fit(self, groups: Sequence[Group]) -> bool:
        """Whether `groups` still hold these very parameters."""
        return [list(map(id, group["params"])) for group in groups] == self._ids

    def extend(self, earlier: "Weights") -> bool:
        """Takes over what `earlier` knows, if these are its groups and some more."""
        if extends := self._ids[: len(earlier._ids)] == earlier._ids and self.names[:1] == earlier.names[:1]:
            self._copies, self._versions = dict(earlier._copies), dict(earlier._versions)
        return extends

    def arrays(self) -> dict[str, Tensor]:
        return {name: to_array(parameter) for name, parameter in self.parameters.items()}

    def remember(self, arrays: Mapping[str, Tensor]) -> None:
        """Notes that the session holds `arrays`."""
        for name, array in arrays.items():
            self._copies[name], self._versions[name] = array.copy(), -1

    def recast(self, edits: Mapping[str, Tensor]) -> bool:
        """Whether an edit changed a shape or dtype, which a session's tensors keep for life."""
        copies = self._copies
        return any((now.shape, now.dtype) != (copies[n].shape, copies[n].dtype) for n, now in edits.items())

    def gradients(self, kind: type[torch.optim.Optimizer], groups: Sequence[Group]) -> Gradients:
        found = Gradients()
        for group, names in zip(groups, self.names, strict=True):
            for name, parameter in zip(names, group["params"], strict=True):
                if (gradient := parameter.grad) is None:
                    continue
                if gradient.layout is torch.strided:
                    found.values[name] = to_array(gradient)
                elif gradient.is_sparse and gradient.sparse_dim() == 1 and moves_only_rows(kind, group):
                    found.rows[name] = to_array(gradient._indices()[0])
                    found.values[name] = to_array(gradient._values())
                elif kind is torch.optim.SparseAdam:
                    raise Invalid(f"the gradient of {name!r} must be sparse by rows, as an Embedding's is")
                else:
                    found.values[name] = to_array(gradient.to_dense())
        return found

    def edits(self, step: Gradients | None = None) -> dict[str, Tensor]:
        """The tensors that differ from the session's.

        Before a `step`, frozen layers and large tables are spared a full comparison: it checks all that the
        step will overwrite, and all that torch saw being written.
        """
        edits, copies = {}, self._copies
        for name, parameter in self.parameters.items():
            partial = step is not None and (name not in step.values or name in step.rows)
            if step and partial and self._untouched(name, step.rows.get(name)):
                continue
            if not _same(now := to_array(parameter), copies[name]):
                edits[name] = now
            elif partial:
                self._versions[name] = parameter._version
        return edits

    def _untouched(self, name: str, rows: Tensor | None) -> bool:
        parameter, copy = self.parameters[name], self._copies[name]
        if copy.base is not None:  # or it would keep a whole old reply alive
            copy = self._copies[name] = copy.copy()
        if parameter._version != self._versions[name] or shape_of(parameter) != copy.shape:
            return False
        return rows is None or _same(to_array(parameter.data[torch.tensor(rows)]), copy[rows])

    def take(self, arrays: Mapping[str, Tensor], rows: Mapping[str, Tensor]) -> None:
        """Writes a reply into the parameters."""
        written = [self.parameters[name] for name in arrays]
        torch.autograd.graph.increment_version(written)
        for (name, array), parameter in zip(arrays.items(), written, strict=True):
            if name in rows:
                self._copies[name][rows[name]] = array
                parameter.data[torch.tensor(rows[name])] = to_tensor(array, parameter).to(parameter.device)
            else:
                self._copies[name] = array
                if parameter.is_cpu:
                    to_array(parameter)[...] = array
                else:
                    parameter.data.copy_(to_tensor(array, parameter))
            self._versions[name] = parameter._version
