"""The fields of each request, apart from its tensors."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from gradwire_workers.commands.metrics import Metrics
from gradwire_workers.federation.clients import ClientName, Cohort
from gradwire_workers.runtime.schema import Count, Model, quoted
from gradwire_workers.session.settings import Changes, FloatName, Group, Optimizer, Tied


def _label(name: str) -> str:
    if name.isdecimal() or not re.fullmatch(r"\w[\w.=@+-]{0,99}", name):
        raise ValueError(
            f"{quoted(name)} cannot be a label, which is 1 to 100 letters, digits and `_.=@+-`, starts with "
            "a letter or digit, and is not a number"
        )
    return name


def _version(given: Any) -> Any:
    """A query's text is a number if it is all digits."""
    if isinstance(given, str) and not (given.isascii() and given.isdecimal()):
        return _label(given)
    if isinstance(given, str) and len(given) < 17:
        given = int(given)
    if not isinstance(given, int | float) or not 0 <= given < 2**53 or given % 1:
        raise ValueError("a version is a whole number from 0, or a label")
    return int(given)


LabelName = Annotated[str, AfterValidator(_label)]
Version = Annotated[int | str, BeforeValidator(_version)]
BaseVersion = Annotated[Count | None, Field(description="The version that the request was computed from.")]
SessionId = Annotated[str | None, Field(description="The request is stale if the session has another `id`.")]
Tag = Annotated[
    Annotated[str, Field(min_length=1, max_length=64)] | None,
    Field(description="Any text. The site's status gives it back once this contribution has been applied."),
]
ReplyDType = Annotated[FloatName | None, Field(description="The dtype of the reply's float tensors.")]


class NoFields(Model):
    pass


class Wake(Model):
    at: float


class Step(Model):
    optimizer: Optimizer = Field({}, description="Hyperparameters for this step only.")
    groups: list[Group] = Field([], description="Hyperparameters of some tensors, for this step only.")
    metrics: Metrics = {}
    base_version: BaseVersion = None
    session_id: SessionId = None
    dtype: ReplyDType = None
    tied: Tied = {}


class SetParameters(Model):
    tied: Tied = {}
    add: bool = Field(False, description="Whether names that the session lacks may be added.")
    groups: list[Group] | None = Field(
        None, description="Replace the session's, as for a tensor being added."
    )
    base_version: BaseVersion = None


Averaged = Annotated[
    bool, Field(description="Read the `ema`, or else the weights that a schedule-free rule evaluates.")
]


class Read(Model):
    names: list[str] | None = Field(None, description="Tensors to return whole.")
    averaged: Averaged = False
    dtype: ReplyDType = None


class Report(Model):
    metrics: Metrics
    version: Version | None = Field(None, description="A number or a label. By default the current one.")


class OfSite(Model):
    client: ClientName | None = Field(None, description="Required, unless a participant's token names it.")


class Status(OfSite):
    until_version: Count | None = None


class Population(Model):
    clients: list[str]


class Evaluation(OfSite):
    version: Version = Field(description="The version that was evaluated, or its label.")
    session_id: SessionId = None
    weight: float = Field(1.0, gt=0, description="Its share in the mean, such as its number of examples.")
    metrics: Metrics


class Contribution(OfSite):
    base_version: BaseVersion = None
    session_id: SessionId = None
    weight: float = Field(1.0, gt=0, description="Its share in a mean, such as its number of examples.")
    metrics: Metrics = {}
    tied: Tied = {}
    tag: Tag = None
    block_size: int = Field(
        256, ge=1, le=1 << 16, description="How many elements of an int8 tensor share each of its `scales`."
    )


class Steer(Model):
    """Either an `action` or a `cohort`."""

    action: Literal["close", "abandon"] | None = None
    cohort: Cohort | None = Field(None, description="Who may join this round. null restores the setting.")
    base_version: Count | None = Field(None, description="Act only if the session is at this version.")
    session_id: SessionId = None

    @model_validator(mode="after")
    def _one_thing(self) -> Self:
        if (self.action is None) != ("cohort" in self.model_fields_set):
            raise ValueError('give either "action", which is "close" or "abandon", or "cohort"')
        return self


class Close(Model):
    failure: str | None = None  # why the round could not close, so that it is abandoned instead


class Fork(Changes):
    name: str = Field(description="The new session's name.")
    version: Version | None = Field(None, description="A kept version or its label, to branch from.")


class KeepVersion(Model):
    """`tensors` are kept with the label too."""

    version: Version | None = Field(None, description="The current version by default, or one that is kept.")
    ttl_s: float | None = Field(None, gt=0, le=1e10, description="By default the label does not expire.")
    extra: dict[str, Any] = Field({}, description="Any JSON, which is kept with the label.")
    session_id: SessionId = None


class Rewind(Model):
    version: Version = Field(description="A kept version, or its label.")
    base_version: BaseVersion = None
    session_id: SessionId = None


class Expire(Model):
    at: float
