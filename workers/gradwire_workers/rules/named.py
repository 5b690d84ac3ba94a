"""What rules and schedules share: resolved settings with a name."""

from typing import Annotated, Any

from pydantic import Field

from gradwire_workers.runtime.schema import Model

Fraction = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]
Length = Annotated[int, Field(ge=1, le=2**53)]


class Named(Model):
    name: str

    def settings(self) -> dict[str, Any]:
        """Every setting, defaults included, as JSON values."""
        return self.model_dump(mode="json")
