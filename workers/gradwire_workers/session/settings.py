"""A session's settings, as users write them."""

from typing import Annotated, Any, Literal

from pydantic import Field

from gradwire_workers.federation.settings import Federation
from gradwire_workers.schema import Count, Model, NonNegative, Positive

Pattern = Annotated[str, Field(min_length=1, max_length=4096)]
FloatName = Literal["float64", "float32", "float16", "bfloat16"]

# BatchNorm's statistics, as torch, Keras and Flax name them.
_BUFFERS = [
    *("*running_mean", "*running_var", "*num_batches_tracked"),
    *("*moving_mean", "*moving_variance", "*moving_mean:0", "*moving_variance:0"),
    *("batch_stats[/.]*", "*[/.]batch_stats[/.]*"),
]


class Group(Model):
    """Tensors with hyperparameters, or a rule, of their own."""

    match: list[Pattern] = Field(min_length=1, description="Names, or patterns with `*`, `?` and `[...]`.")
    optimizer: dict[str, Any] = Field({}, description="What differs from the session's `optimizer`.")


class Clip(Model):
    """Limits on the gradient, applied in this order."""

    value: Positive | None = Field(None, description="The largest magnitude of an element.")
    norm: Positive | None = Field(None, description="The largest norm of one tensor.")
    global_norm: Positive | None = Field(None, description="The largest norm of all of a step's gradients.")


class Noise(Model):
    """Gaussian noise of variance scale / (1 + steps so far)^decay, added after clipping. Not privacy."""

    scale: NonNegative = 0.01
    decay: Annotated[float, Field(ge=0, le=16)] = 0.55
    seed: Count = 0


class Changes(Model):
    """The settings that can change in a running session. `null` turns one off."""

    optimizer: dict[str, Any] = Field(
        {},
        description="The rule's `name`, a `preset` and hyperparameters: see `GET /v1/optimizers`.",
        examples=[{"name": "adam", "lr": 0.1}],
    )
    groups: list[Group] | None = Field(None, description="The first group that matches a tensor wins.")
    schedule: dict[str, Any] | None = Field(None, description="Multiplies each group's rate.")
    clip: Clip | None = None
    noise: Noise | None = None
    federation: Federation | None = None
    max_staleness: Count = Field(0, description="How many versions a step's `base_version` may be behind.")
    staleness_exponent: Annotated[float, Field(ge=0, le=16)] = Field(
        0, description="A step that is s versions stale has its rate multiplied by (1 + s)^-exponent."
    )


class Settings(Changes):
    """All settings. Only `optimizer.name` is required, and not that in a federated session."""

    buffers: list[Pattern] = Field(_BUFFERS, description="Float tensors that are stored but never optimized.")
    dtype: FloatName = Field("float64", description="The dtype of tensors first given as JSON.")
