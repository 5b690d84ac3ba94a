"""Between a torch optimizer's `state` and a session's checkpoint, whose slots carry torch's names."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import optim

from gradwire import codec
from gradwire._json import plain
from gradwire.dtypes import FLOATS, Tensor, is_float
from gradwire.errors import Invalid
from gradwire.torch._arrays import to_array, to_tensor
from gradwire.torch.server_rule import ServerRule

type State = defaultdict[torch.Tensor, Any]

# The numbers that torch keeps as 0-d tensors, and the service as a tensor's `memory`.
_SCALARS = ("mu_product", "eta", "mu")
_MEMORY = "memory/"  # starts the key of each such number of a `ServerRule`, which is a plain float
_UNCOUNTED = ("SGD", "Muon")


def read(checkpoint: Tensor, kind: type[optim.Optimizer], parameters: Mapping[str, torch.Tensor]) -> State:
    """The state of `parameters`, on the CPU. That of a 16-bit parameter stays float32."""
    fields, tensors = codec.decode(checkpoint)
    slots: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, array in codec.by_field(tensors, "parameters").get("state", {}).items():
        slot, _, name = key.partition("/")
        slots[name][slot] = array
    state: State = defaultdict(dict)
    is_served = issubclass(kind, ServerRule)
    for name, parameter in parameters.items():
        if name not in slots and not (is_served and name in fields["progress"]):
            continue
        progress = fields["progress"].get(name, {"steps": 0, "memory": {}})
        entry = state[parameter]
        if kind is optim.SparseAdam:
            entry["step"] = progress["steps"]
        elif kind.__name__ not in _UNCOUNTED:
            entry["step"] = _scalar(progress["steps"])
        for key, number in progress["memory"].items():
            if is_served:
                entry[_MEMORY + key] = float(number)
            elif key in _SCALARS:
                entry[key] = _scalar(number)
        for slot, array in slots[name].items():
            value = to_tensor(array, parameter)
            # torch's fused kernels take for granted that state has its parameter's strides.
            layout = parameter if parameter.shape == value.shape else value
            entry[slot] = torch.empty_like(layout, dtype=value.dtype, device="cpu").copy_(value)
    return state


def masters(checkpoint: Tensor) -> dict[str, Tensor]:
    """The float32 values of the 16-bit parameters."""
    fields, tensors = codec.decode(checkpoint)
    return {name: tensors[name] for name in fields["dtypes"]}


def unround(state: State, parameters: Iterable[torch.Tensor], saved: Iterable[Mapping[str, Any]]) -> None:
    """Gives `state` the float32 tensors of `saved`, wherever torch has rounded them to their parameter."""
    for parameter, entry in zip(parameters, saved, strict=True):
        for slot, wide in entry.items():
            loaded = state.get(parameter, {}).get(slot)
            dense = isinstance(wide, torch.Tensor) and not wide.is_sparse and loaded is not None
            if dense and wide.itemsize > loaded.itemsize and torch.equal(wide.to(loaded), loaded):
                state[parameter][slot] = wide


def count(state: State) -> int | None:
    """The steps that a state counts, if its optimizer counts them."""
    return max((int(entry["step"]) for entry in state.values() if "step" in entry), default=None)


def _scalar(value: float) -> torch.Tensor:
    wide = torch.get_default_dtype() is torch.float64
    return torch.tensor(float(value), dtype=torch.float64 if wide else torch.float32, device="cpu")


def write(
    state: State,
    parameters: Mapping[str, torch.Tensor],
    masters: Mapping[str, Tensor],
    *,
    buffers: Mapping[str, Tensor],
    carried: tuple[Tensor, Collection[str]] | None = None,
    **fields: Any,
) -> Tensor:
    """A checkpoint, with `masters` for 16-bit parameters, and the named tensors `carried` from another."""
    tensors = {}
    dtypes = {}
    progress = {}
    for name, parameter in parameters.items():
        array = to_array(parameter)
        tensors[name] = array
        if array.itemsize == 2 and is_float(array.dtype):
            dtypes[name] = array.dtype.name
            master = masters.get(name)
            tensors[name] = (
                master if master is not None and master.shape == array.shape else array.astype(FLOATS["F32"])
            )
        entry = {key: value for key, value in state.get(parameter, {}).items() if value is not None}
        if not entry or not is_float(array.dtype):
            continue
        memory = {key: float(entry.pop(key)) for key in _SCALARS if key in entry}
        for key in [key for key in entry if key.startswith(_MEMORY)]:
            memory[key.removeprefix(_MEMORY)] = float(entry.pop(key))
        if "momentum_buffer" in entry:
            memory["buffer_begun"] = 1.0
        progress[name] = {"steps": int(entry.pop("step", 1)), "memory": memory}
        for slot, value in entry.items():
            if not isinstance(value, torch.Tensor):
                raise Invalid(f"the state of {name!r} has {slot!r}, which is not a tensor")
            tensors[codec.tagged("state", f"{slot}/{name}")] = to_array(value.to_dense())
    if carried:
        theirs, arrays = codec.decode(carried[0])
        names = carried[1]
        grouped = codec.by_field(arrays, "parameters")
        tensors |= {name: grouped["parameters"][name] for name in names}
        for key, array in grouped.get("state", {}).items():
            if key.partition("/")[2] in names:
                tensors[codec.tagged("state", key)] = array
        dtypes |= {name: dtype for name, dtype in theirs["dtypes"].items() if name in names}
        progress |= {name: each for name, each in theirs["progress"].items() if name in names}
    tensors |= buffers
    fields |= {"format": 2, "dtypes": dtypes, "progress": progress}
    return codec.pack(plain(fields), tensors)


def with_edits(master: Tensor, array: Tensor) -> Tensor:
    """A 16-bit `array` in float32, with the master's element wherever it is that element rounded."""
    wide = array.astype(FLOATS["F32"])
    if master.shape == array.shape:
        unedited = master.astype(array.dtype) == array
        wide[unedited] = master[unedited]
    return wide


def only(state: State, parameters: Collection[torch.Tensor], *, inside: bool = True) -> State:
    """The entries of `parameters`, or else all the others."""
    ids = set(map(id, parameters))
    return defaultdict(dict, {key: entry for key, entry in state.items() if (id(key) in ids) == inside})


def differs(state: State, other: State) -> bool:
    ours, theirs = (
        {(id(parameter), key): value for parameter, entry in each.items() for key, value in entry.items()}
        for each in (state, other)
    )
    return ours.keys() != theirs.keys() or not all(
        value is not None
        and torch.equal(torch.as_tensor(value).to_dense().cpu(), torch.as_tensor(theirs[key]))
        for key, value in ours.items()
    )


def on_devices(state: State, *, narrow: bool = False) -> State:
    """A copy of `state` beside its parameters. With `narrow` it has their dtypes, as torch's steps need."""
    moved: State = defaultdict(dict)
    for parameter, entry in state.items():
        for key, value in entry.items():
            if isinstance(value, torch.Tensor):
                dtype = parameter.dtype if narrow and key not in ("step", *_SCALARS) else None
                value = value.to(None if key == "step" else parameter.device, dtype, copy=True)
            moved[parameter][key] = value
    return moved
