"""The parts of the `federation` settings that are objects of their own."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from gradwire.errors import Invalid
from gradwire.secure.limits import FEWEST_MEMBERS, MOST_MEMBERS
from gradwire_workers.federation.clients import Clients
from gradwire_workers.runtime.schema import Model, Switch, switch

LARGEST_CLIP_NORM = 1e30
LARGEST_NOISE = 1e6


class AdaptiveClip(Switch):
    """`clip_norm` follows a quantile of the clients' norms (Andrew et al. 2021)."""

    quantile: float = Field(0.5, ge=0, le=1, description="The share of clients that are not to be clipped.")
    lr: float = Field(0.2, gt=0, le=10, description="The rate of the norm's logarithm.")
    count_noise: Annotated[float, Field(gt=0, le=1e9)] | None = Field(
        None,
        description="The standard deviation of the noise on the count of unclipped clients. By default a "
        "twentieth of the clients, or `noise_multiplier` if that is more.",
    )


class Privacy(Model):
    """Central differential privacy for whole clients. A change is merged into the present fields."""

    clip_norm: Annotated[float, Field(gt=0, le=LARGEST_CLIP_NORM)] | None = Field(
        None, description="Required: the largest L2 norm of one client's delta."
    )
    noise_multiplier: Annotated[float, Field(ge=0, le=LARGEST_NOISE)] | None = Field(
        None, description="The standard deviation of the noise on the sum, over `clip_norm`."
    )
    delta: float = Field(1e-5, ge=1e-100, lt=1, description="The δ at which the status gives ε.")
    max_epsilon: Annotated[float, Field(gt=0, le=1e6)] | None = Field(
        None, description="A round that would pass it never opens. It can only be lowered."
    )
    rounds: Annotated[int, Field(ge=1, le=10**7)] | None = Field(
        None, description="In place of `noise_multiplier`: how many rounds in all `max_epsilon` is to last."
    )
    adaptive_clip: AdaptiveClip | None = switch("Lets `clip_norm` follow the clients' norms.")

    def merged(self, changes: Self) -> Self:
        given = {name: getattr(changes, name) for name in changes.model_fields_set}
        if changes.rounds is not None or changes.noise_multiplier is not None:
            given = {"rounds": None, "noise_multiplier": None} | given  # Each takes the other's place.
        return self.model_copy(update=given)

    def check(self) -> None:
        if self.clip_norm is None:
            raise Invalid("federation.privacy.clip_norm is required: the largest norm of one client's delta")
        if (self.noise_multiplier is None) == (self.rounds is None):
            raise Invalid("federation.privacy takes either noise_multiplier, or rounds with max_epsilon")
        if self.rounds and self.max_epsilon is None:
            raise Invalid("federation.privacy.rounds needs max_epsilon, the budget for those rounds")


class Sample(Model):
    """How the server draws each round's cohort: by `count` or by `rate`."""

    count: Clients | None = Field(
        None, description="This many, of the `cohort` or else of those with tokens."
    )
    rate: Annotated[float, Field(gt=0, le=1)] | None = Field(
        None, description="Each of the `cohort` independently, with this probability."
    )

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if (self.count is None) == (self.rate is None):
            raise ValueError("give either count or rate")
        return self


class Secure(Switch):
    """Secure aggregation: the server sees only masked vectors and their sum."""

    threshold: Annotated[int, Field(ge=FEWEST_MEMBERS, le=MOST_MEMBERS)] | None = Field(
        None,
        description="How many of a round's members must stay to its end. By default two thirds, and always "
        "more than half.",
    )
    phase_s: float = Field(60, gt=0, le=1e9, description="The longest wait for keys, shares or unmasking.")
