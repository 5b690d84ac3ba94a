"""An optimizer's parameters, beside a host copy of what the session last said that they are.

An edit through `p.data` leaves no trace in torch, so only comparing with that copy finds it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain

import torch

from gradwire.dtypes import Tensor
from gradwire.errors import Invalid
from gradwire.torch._arrays import is_same, shape_of, to_array, to_tensor
from gradwire.torch._names import parameter_names
from gradwire.torch._rules import Group, moves_only_rows


@dataclass(slots=True)
class Gradients:
    """A step's gradients. Those in `rows` are sparse."""

    values: dict[str, Tensor] = field(default_factory=dict)
    rows: dict[str, Tensor] = field(default_factory=dict)


def _names(groups: Sequence[Group], kept: list[list[str]], known: Mapping[int, str]) -> list[list[str]]:
    """After `kept`, the names that the optimizer was given, or else the numbers that `state_dict` uses.

    `known` has the model's names, and earlier ones, by id: `param_names` does not follow a dropped parameter.
    """
    names = list(kept)
    taken = set(chain(*kept))
    for group in groups[len(kept) :]:
        names.append([])
        given = group.get("param_names", ())
        for index in range(len(group["params"])):
            name = given[index] if index < len(given) else str(len(taken))
            name = known.get(id(group["params"][index]), name)
            names[-1].append(f"{name}#{len(taken)}" if name in taken else name)
            taken.add(names[-1][-1])
    return names


class _Weight:
    """One parameter. `copy` is what the session holds, and `version` torch's count of writes at that time."""

    __slots__ = ("_address", "_alias", "copy", "parameter", "version", "view")
    copy: Tensor

    def __init__(self, parameter: torch.Tensor) -> None:
        self.parameter = parameter
        self.version = -1
        self.view: Tensor | None = None
        self._alias = parameter
        self._address = -1

    def array(self) -> Tensor:
        """The parameter as an array. The view is kept, since `to_array` is slow for many small tensors."""
        parameter = self.parameter
        if (
            self.view is not None
            and parameter.data_ptr() == self._address
            and parameter.is_set_to(self._alias)
        ):
            return self.view
        array = to_array(parameter)
        if parameter.is_cpu:
            self.view = array
            self._alias = parameter.detach()
            self._address = parameter.data_ptr()
        return array

    def untouched(self, rows: Tensor | None) -> bool:
        """Whether torch saw no write, and `rows` are as they were."""
        parameter = self.parameter
        if self.copy.base is not None:  # As a view, it would keep a whole old reply in memory.
            self.copy = self.copy.copy()
        if parameter._version != self.version:
            return False
        return rows is None or (
            shape_of(parameter) == self.copy.shape
            and is_same(to_array(parameter.data[torch.tensor(rows)]), self.copy[rows])
        )


class Weights:
    """`extends` says that these are the groups of `earlier`, and perhaps more.

    Those keep their names, although loading a `state_dict` brings its own. `spelled` gives a name as a
    resumed session has it.
    """

    def __init__(
        self,
        groups: Sequence[Group],
        earlier: Weights | None = None,
        model: torch.nn.Module | None = None,
        spelled: Callable[[str], str] = str,
    ) -> None:
        self._spelled: Callable[[str], str] = earlier._spelled if earlier else spelled
        self._model: torch.nn.Module | None = earlier._model if earlier else model
        self._ids: list[list[int]] = [list(map(id, group["params"])) for group in groups]
        kept = earlier if earlier and self._ids[: len(earlier._ids)] == earlier._ids else None
        self.extends = kept is not None
        before = earlier.parameters if earlier else {}
        known = {id(parameter): name for name, parameter in before.items() if not name.isdecimal()}
        known |= parameter_names(self._model)
        names = _names(groups, kept.names if kept else [], known)
        self.names: list[list[str]] = [list(map(self._spelled, own)) for own in names]
        self.parameters: dict[str, torch.Tensor] = dict(
            zip(chain(*self.names), chain(*(group["params"] for group in groups)), strict=True)
        )
        self._each: dict[str, _Weight] = {name: _Weight(p) for name, p in self.parameters.items()}
        self._each |= kept._each if kept else {}
        owners: dict[tuple[torch.device, int], str] = {}
        for name, parameter in self.parameters.items():
            owner = owners.setdefault((parameter.device, parameter.data_ptr() or id(parameter)), name)
            if owner != name:
                raise Invalid(
                    f"parameters {owner!r} and {name!r} are the same memory, which torch would step twice; "
                    "tie weights by sharing one Parameter, and list it once, as model.parameters() does"
                )

    def match(self, groups: Sequence[Group]) -> bool:
        """Whether `groups` still hold these very parameters."""
        return [list(map(id, group["params"])) for group in groups] == self._ids

    def arrays(self) -> dict[str, Tensor]:
        return {name: weight.array() for name, weight in self._each.items()}

    def as_stored(self, masters: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """What a session that was given these weights and `masters` returns."""
        arrays = self.arrays()
        return arrays | {name: master.astype(arrays[name].dtype) for name, master in masters.items()}

    def remember(self, arrays: Mapping[str, Tensor]) -> None:
        """Notes that the session holds `arrays`."""
        for name, array in arrays.items():
            self._each[name].copy = array.copy()
            self._each[name].version = -1

    def recast(self, edits: Mapping[str, Tensor]) -> bool:
        """Whether an edit changed a shape or dtype, which a session's tensors keep for life."""
        pairs = ((now, self._each[name].copy) for name, now in edits.items())
        return any(now.shape != copy.shape or now.dtype != copy.dtype for now, copy in pairs)

    def gradients(self, kind: type[torch.optim.Optimizer], groups: Sequence[Group]) -> Gradients:
        found = Gradients()
        for group, names in zip(groups, self.names, strict=True):
            for name, parameter in zip(names, group["params"], strict=True):
                gradient = parameter.grad
                if gradient is None:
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

    def edits(self) -> dict[str, Tensor]:
        """The tensors that differ from the session's."""
        return {name: now for name, now in self.arrays().items() if not is_same(now, self._each[name].copy)}

    def compare_before(self, step: Gradients) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The edits, and the views through which `take` can write this step's reply.

        Frozen layers and large tables are spared a full comparison: it checks all that the step will
        overwrite, and all that torch saw being written.
        """
        edits = {}
        views = {}
        for name, weight in self._each.items():
            is_partial = name not in step.values or name in step.rows
            if is_partial and weight.untouched(step.rows.get(name)):
                continue
            now = weight.array()
            if now is weight.view:
                views[name] = now
            if not is_same(now, weight.copy):
                edits[name] = now
            elif is_partial:
                weight.version = weight.parameter._version
        return edits, views

    def edit(self, arrays: Mapping[str, Tensor]) -> None:
        """Writes into the parameters as a script would, so the session has yet to hear of it."""
        for name, array in arrays.items():
            parameter = self.parameters[name]
            parameter.detach().copy_(to_tensor(array, parameter))

    def take(
        self, arrays: Mapping[str, Tensor], rows: Mapping[str, Tensor], views: Mapping[str, Tensor]
    ) -> None:
        """Writes a reply into the parameters."""
        torch.autograd.graph.increment_version([self.parameters[name] for name in arrays])
        for name, array in arrays.items():
            weight = self._each[name]
            parameter = weight.parameter
            if name in rows:
                weight.copy[rows[name]] = array
                parameter.data[torch.tensor(rows[name])] = to_tensor(array, parameter).to(parameter.device)
            else:
                weight.copy = array
                if name in views:
                    views[name][...] = array
                elif parameter.is_cpu:
                    weight.array()[...] = array
                else:
                    parameter.data.copy_(to_tensor(array, parameter))
            weight.version = parameter._version
