"""The fields of each request, apart from its tensors."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from gradwire_workers.schema import Model
from gradwire_workers.session.settings import Changes, Count, FloatName, Group


def _number(value: Any) -> Any:
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    if isinstance(value, bool):
        raise ValueError("a metric is a number, not true or false")
    return value


Label = Annotated[str, Field(min_length=1, max_length=200)]
Metrics = Annotated[
    dict[Label, Annotated[float, BeforeValidator(_number)]],
    Field(max_length=100, description="Numbers to keep in the history, such as the loss."),
]
BaseVersion = Annotated[Count | None, Field(description="The version that the request was computed from.")]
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
    dtype: ReplyDType = None


class SetParameters(Model):
    add: bool = Field(False, description="Whether names that the session lacks may be added.")
    base_version: BaseVersion = None


class Read(Model):
    names: list[str] | None = Field(None, description="Tensors to return whole.")
    dtype: ReplyDType = None


class Report(Model):
    metrics: Metrics
    version: Count | None = Field(None, description="By default the current one.")


class Fork(Changes):
    name: str = Field(description="The new session's name.")
