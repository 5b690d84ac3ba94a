"""What a `state_dict` holds beyond torch's own format, so that a run goes on from it exactly.

It lies in the first of the `param_groups`, because plain torch carries their entries along unchanged.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

KEY = "gradwire"


@dataclass
class Extras:
    """Each list has an item for each parameter, in order. All is plain, for `weights_only=True`."""

    session: str
    steps: int
    schedule_memory: dict[str, float]
    checksums: list[int]  # Of the weights that the state belongs with.
    masters: list[torch.Tensor | None]  # The float32 value of each 16-bit parameter.
    wide_state: list[dict[str, Any]]  # The state of those too, which plain torch rounds as it loads it.

    @classmethod
    def find(cls, groups: Sequence[Mapping[str, Any]], state: Mapping[Any, Any]) -> Extras | None:
        """The extras in these groups, unless a local optimizer has since moved on from them."""
        if not groups or KEY not in groups[0]:
            return None
        extras = cls(**groups[0][KEY])
        if len(extras.checksums) != sum(len(group["params"]) for group in groups):
            return None
        if any(entry.get("step", 0) > extras.steps for entry in state.values()):
            return None
        return extras

    def added_to(self, groups: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
        return [{**groups[0], KEY: dict(vars(self))}, *groups[1:]]


def without_extras(groups: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    return [{key: value for key, value in group.items() if key != KEY} for group in groups]
