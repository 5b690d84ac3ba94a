"""What a step or a read returns."""

from dataclasses import dataclass
from typing import Any

from gradwire import _lazy
from gradwire.dtypes import Tensor


class Parameters(dict[str, Tensor]):
    """Name → array, all of one version. The arrays are the caller's: no later call overwrites them.

    `rows` holds the sorted indices of each tensor that came back in part, and `info` the reply's other
    fields, such as `step`, `lr` and `gradient_norm`.
    """

    info: dict[str, Any]
    rows: dict[str, Tensor]

    @classmethod
    def from_body(cls, body: Tensor) -> Parameters:
        return cls.of(*_lazy.codec.decode(body))

    @classmethod
    def of(cls, fields: dict[str, Any], tensors: dict[str, Tensor]) -> Parameters:
        grouped = _lazy.codec.by_field(tensors, "parameters")
        parameters = cls(grouped.get("parameters", {}))
        for second, first in fields.get("tied", {}).items():
            if first in parameters:
                parameters.setdefault(second, parameters[first])
        parameters.info = fields
        parameters.rows = grouped.get("rows", {})
        return parameters

    def __bool__(self) -> bool:
        """True even with no tensors, since a call that fails raises."""
        return True

    @property
    def version(self) -> int:
        return int(self.info["version"])

    @property
    def replayed(self) -> bool:
        """Whether the write had been applied already, by an earlier request with the same key."""
        return bool(self.info.get("replayed"))


@dataclass(frozen=True)
class Label:
    """A kept version's label, with what was kept beside it. Times are seconds since 1970."""

    label: str
    version: int
    created: float
    expires: float | None
    extra: dict[str, Any]
    tensors: dict[str, Tensor]
