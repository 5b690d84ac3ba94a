"""The fields of each request, apart from its tensors."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from gradwire_workers.federation.clients import ClientName, Cohort
from gradwire_workers.runtime.schema import Count, Model, unboxed
from gradwire_workers.session.settings import Changes, FloatName, Group


def _number(value: Any) -> Any:
    value = unboxed(value)
    if isinstance(value, bool):
        raise ValueError("a metric is a number, not true or false")
    return None if value == "NA" else value  # R writes a missing number so.


def _finite_or_none(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


_AnyFloat = Annotated[float, Field(allow_inf_nan=True)]
_Metric = Annotated[_AnyFloat | None, BeforeValidator(_number), AfterValidator(_finite_or_none)]
Label = Annotated[str, Field(min_length=1, max_length=200)]
Metrics = Annotated[
    dict[Label, _Metric],
    Field(max_length=100, description="Numbers for the history, such as the loss. NaN and Inf become null."),
]
BaseVersion = Annotated[Count | None, Field(description="The version that the request was computed from.")]
SessionId = Annotated[str | None, Field(description="The request is stale if the session has another `id`.")]
ReplyDType = Annotated[FloatName | None, Field(description="The dtype of the reply's float tensors.")]


class NoFields(Model):
    pass


class Wake(Model):
    at: float


class Step(Model):
    optimizer: dict[str, Any] = Field({}, description="Hyperparameters for this step only.")
    groups: list[Group] = Field([], description="Hyperparameters of some tensors, for this step only.")
    metrics: Metrics = {}
    base_version: BaseVersion = None
    session_id: SessionId = None
    dtype: ReplyDType = None


class SetParameters(Model):
    add: bool = Field(False, description="Whether names that the session lacks may be added.")
    groups: list[Group] | None = Field(
        None, description="Replace the session's, as for a tensor being added."
    )
    base_version: BaseVersion = None


class Read(Model):
    names: list[str] | None = Field(None, description="Tensors to return whole.")
    dtype: ReplyDType = None


class Report(Model):
    metrics: Metrics
    version: Count | None = Field(None, description="By default the current one.")


class Contribution(Model):
    client: ClientName | None = Field(None, description="Required, unless a participant's token names it.")
    base_version: BaseVersion = None
    session_id: SessionId = None
    weight: float = Field(1.0, gt=0, description="Its share in a mean, such as its number of examples.")
    metrics: Metrics = {}
    block_size: int = Field(
        256, ge=1, le=1 << 16, description="How many elements of an int8 tensor share each of its `scales`."
    )


class Steer(Model):
    """Either an `action` or a `cohort`."""

    action: Literal["close", "abandon"] | None = None
    cohort: Cohort | None = Field(None, description="Who may join this round. null restores the setting.")
    base_version: Count | None = Field(None, description="Act only if the session is at this version.")

    @model_validator(mode="after")
    def _one_thing(self) -> Self:
        if (self.action is None) != ("cohort" in self.model_fields_set):
            raise ValueError('give either "action", which is "close" or "abandon", or "cohort"')
        return self


class Close(Model):
    failure: str | None = None  # why the round could not close, so that it is abandoned instead


class Fork(Changes):
    name: str = Field(description="The new session's name.")
