"""The several names that one tensor can have: under the wrappers of a torch model, or as a tied weight."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping

import numpy as np

from gradwire.dtypes import Tensor
from gradwire.errors import Invalid

# The attributes under which torch.compile, activation checkpointing and FSDP hold what they wrap.
WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_DISTRIBUTED = "module"  # That of DistributedDataParallel, which a model may also use for a part of its own.


def _bare(name: str) -> str:
    *path, own = name.split(".")
    return ".".join([*(part for part in path if part not in WRAPPERS and part != _DISTRIBUTED), own])


def speller(known: Collection[str], tied: Mapping[str, str]) -> Callable[[str], str]:
    """Gives the known name that a name stands for, or else that name. `tied` maps second names to first."""
    by_bare: dict[str, list[str]] = defaultdict(list)
    same: dict[str, list[str]] = defaultdict(list)
    for second, first in tied.items():
        same[first].append(second)

    def spelled(name: str) -> str:
        if name in known:
            return name
        if not by_bare:
            for each in known:
                by_bare[_bare(each)].append(each)
        first = tied.get(name, name)
        for candidate in (name, first, *same[first]):
            matches = [candidate] if candidate in known else by_bare.get(_bare(candidate), [])
            if len(matches) == 1:
                return matches[0]
        return name

    return spelled


def respelled(tensors: Mapping[str, Tensor], spelled: Callable[[str], str]) -> dict[str, Tensor]:
    """Each tensor once, under its known name."""
    result: dict[str, Tensor] = {}
    given_as: dict[str, str] = {}
    for name, tensor in tensors.items():
        known = spelled(name)
        if known in result and result[known] is not tensor and not np.array_equal(result[known], tensor):
            raise Invalid(
                f"{given_as[known][:120]!r} and {name[:120]!r} are one tensor, but their values differ"
            )
        result[known] = tensor
        given_as[known] = name
    return result
