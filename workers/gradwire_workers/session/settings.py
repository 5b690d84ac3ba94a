"""A session's settings, as users write them."""

import json
import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, model_validator

from gradwire_workers.federation.settings import Federation
from gradwire_workers.runtime.schema import Count, Model, NonNegative, Positive

Pattern = Annotated[str, Field(min_length=1, max_length=4096)]
FloatName = Literal["float64", "float32", "float16", "bfloat16"]

Tied = Annotated[
    dict[Pattern, Pattern],
    Field(max_length=100_000, description="Maps the second name of each tied weight to its first."),
]

MOST_KEPT = 10_000
_MOST_METADATA_BYTES = 256 << 10
_KERAS_CLIPS = {"clipvalue": "value", "clipnorm": "norm", "global_clipnorm": "global_norm"}


def _in_our_names(given: dict[str, Any]) -> dict[str, Any]:
    """What can be respelled before the rule is known. `rules.spellings` does the rest."""
    if str(given.get("preset")).lower() == "keras" and isinstance(given.get("name"), str):
        given = given | {"name": re.sub(r"_\d+$|_", "", given["name"])}  # Keras's second AdamW is "adam_w_1".
    if "learning_rate" in given and "lr" in given:
        raise ValueError("learning_rate and lr are two names for one setting; give only one")
    return {"lr" if name == "learning_rate" else name: value for name, value in given.items()}


def _within_limit(metadata: dict[str, Any]) -> dict[str, Any]:
    if len(json.dumps(metadata)) > _MOST_METADATA_BYTES:
        raise ValueError(f"it may have at most {_MOST_METADATA_BYTES} bytes")
    return metadata


Optimizer = Annotated[dict[str, Any], AfterValidator(_in_our_names)]

# BatchNorm's statistics, as torch, Keras and Flax name them.
BATCH_NORM_BUFFERS = [
    *("*running_mean", "*running_var", "*num_batches_tracked"),
    *("*moving_mean", "*moving_variance", "*moving_mean:0", "*moving_variance:0"),
    *("batch_stats[/.]*", "*[/.]batch_stats[/.]*"),
]
# Those, and the statistics of Keras's Normalization layer.
DEFAULT_BUFFERS = [
    *BATCH_NORM_BUFFERS,
    *("*normalization*/mean", "*normalization*/variance"),
    *("*normalization*/mean:0", "*normalization*/variance:0"),
]


class Group(Model):
    """Tensors with hyperparameters, or a rule, of their own."""

    match: list[Pattern] = Field(min_length=1, description="Names, or patterns with `*`, `?` and `[...]`.")
    optimizer: Optimizer = Field({}, description="What differs from the session's `optimizer`.")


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


class Ema(Model):
    """A running average of the weights, which `averaged` reads."""

    decay: Annotated[float, Field(ge=0, lt=1)] = Field(
        0.999, description="The old average's share in a step."
    )

    @model_validator(mode="before")
    @classmethod
    def _by_decay(cls, given: Any) -> Any:
        return {"decay": given} if type(given) in (int, float) else given


class Keep(Model):
    """Versions that stay readable, beside those with a label."""

    last: int = Field(0, ge=0, le=MOST_KEPT, description="This many versions before the current one.")
    every: Annotated[Count, Field(ge=1)] | None = Field(None, description="Each multiple of this.")


class Changes(Model):
    """The settings that can change in a running session. `null` turns one off."""

    optimizer: Optimizer = Field(
        {},
        description="The rule's `name`, a `preset` and hyperparameters: see `GET /v1/optimizers`.",
        examples=[{"name": "adam", "lr": 0.1}],
    )
    groups: list[Group] | None = Field(None, description="The first group that matches a tensor wins.")
    frozen: list[Pattern] | None = Field(
        None, description="Tensors that no step or contribution moves. Sites need not send them."
    )
    schedule: dict[str, Any] | None = Field(None, description="Multiplies each group's rate.")
    clip: Clip | None = None
    noise: Noise | None = None
    ema: Ema | None = None
    federation: Federation | None = None
    max_staleness: Count = Field(0, description="How many versions a step's `base_version` may be behind.")
    staleness_exponent: Annotated[float, Field(ge=0, le=16)] = Field(
        0, description="A step that is s versions stale has its rate multiplied by (1 + s)^-exponent."
    )
    lr_scale: NonNegative = Field(1, description="Multiplies every rate last of all, even a step's own.")
    script_owns_lr: bool = Field(
        False, description="Tells tools to change `lr_scale`, and not the rate itself."
    )
    metadata: Annotated[dict[str, Any], AfterValidator(_within_limit)] | None = Field(
        None, description="Any JSON up to 256 KiB, such as a model's configuration. Sites can read it."
    )
    keep: Keep | None = None
    ttl_s: Annotated[float, Field(gt=0, le=1e10)] | None = Field(
        None, description="The session is deleted this long after its last write."
    )

    @model_validator(mode="before")
    @classmethod
    def _clip_as_keras_gives_it(cls, given: Any) -> Any:
        """A Keras optimizer's configuration holds its clipping."""
        optimizer = given.get("optimizer") if isinstance(given, dict) else None
        if (
            not isinstance(optimizer, dict)
            or str(optimizer.get("preset")).lower() != "keras"
            or given.get("clip")
        ):
            return given
        clip = {ours: optimizer[theirs] for theirs, ours in _KERAS_CLIPS.items() if optimizer.get(theirs)}
        rest = {name: value for name, value in optimizer.items() if name not in _KERAS_CLIPS}
        return {**given, "optimizer": rest, "clip": clip} if clip else given


class Settings(Changes):
    """All settings. Only `optimizer.name` is required, and not that in a federated session."""

    buffers: list[Pattern] = Field(
        [], description="Float tensors that are stored but never optimized, beside the default ones."
    )
    default_buffers: bool = Field(
        True, description="Whether the statistics of BatchNorm and of Keras's Normalization are buffers."
    )
    tied: Tied = {}
    dtype: FloatName = Field("float64", description="The dtype of tensors first given as JSON.")


class StoredSettings(Settings):
    """The settings as a session or a checkpoint keeps them, with every default filled in."""

    defaulted: list[str] = Field([], description="The `federation` settings that the user did not choose.")

    @model_validator(mode="before")
    @classmethod
    def _from_format_1(cls, given: Any) -> Any:
        """Format 1 stored the whole list of buffers, and did not record which settings were chosen."""
        if not isinstance(given, dict) or "buffers" not in given or "default_buffers" in given:
            return given
        federation = given.get("federation")
        defaulted = Federation.model_validate(federation).at_default() if federation else []
        return {**given, "default_buffers": False, "defaulted": defaulted}
