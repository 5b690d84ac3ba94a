"""What rules and schedules share: resolved settings with a name and a canonical key."""

from functools import cached_property
from typing import Annotated, Any

import msgspec
from pydantic import Field

from gradwire_workers.schema import Model

NonNegative = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]
Count = Annotated[int, Field(ge=0, le=2**53)]
Length = Annotated[int, Field(ge=1, le=2**53)]


class Named(Model):
    name: str

    def settings(self) -> dict[str, Any]:
        """Every setting, defaults included, as JSON values."""
        return self.model_dump(mode="json")

    @cached_property
    def key(self) -> str:
        """The settings as canonical JSON."""
        return msgspec.json.encode(self.settings(), order="sorted").decode()
