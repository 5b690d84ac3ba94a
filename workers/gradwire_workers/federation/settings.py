"""The `federation` settings, as users write them."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import AfterValidator, Field, create_model, model_validator

from gradwire.errors import Invalid
from gradwire.secure.limits import FEWEST_MEMBERS, MOST_MEMBERS
from gradwire_workers.federation import plugged
from gradwire_workers.federation.aggregators import METHODS, AggregationMethod
from gradwire_workers.federation.clients import Clients, Cohort
from gradwire_workers.federation.options import Privacy, Sample, Secure
from gradwire_workers.runtime.schema import Count, Model, Positive, one_of, switch

_MOST_CONFIG_BYTES = 64 << 10
_OF_EVERY_MODE = {"config": None, "max_update_norm": None}
_LIMITS = ("max_weight", "max_update_norm")


@dataclass(frozen=True)
class ModeTraits:
    """What the layers below the commands must know of a mode."""

    defaults: dict[str, Any]  # The settings that it takes, with their defaults.
    gathers: bool = False  # Contributions wait in a round, rather than move the model at once.
    synchronous: bool = False  # A round is for one version, and each client is in it at most once.


# `commands.federated.modes` fills this as it is imported, from the file of each mode.
MODE_TRAITS: dict[str, ModeTraits] = {}

_AGGREGATOR_DEFAULTS: dict[str, dict[str, Any]] = {"mean": {}} | {
    name: dict(method.model_construct()) for name, method in METHODS.items()
}


def _filled(model: Model, kind: str, table: dict[str, dict[str, Any]], where: str) -> dict[str, Any]:
    """The model's settings over the defaults of its kind. One that only other kinds take is refused."""
    given = model.model_dump(exclude_none=True)
    choice = given.pop(kind)
    if foreign := given.keys() - table[choice].keys():
        name = min(foreign)
        takers = " and ".join(other for other in table if name in table[other])
        raise Invalid(f"{where}.{name} is a setting of {takers}, and means nothing to {choice}")
    return {kind: choice, **table[choice], **given}


class _AnyAggregator(Model):
    name: Annotated[str, one_of(_AGGREGATOR_DEFAULTS)] = "mean"

    @model_validator(mode="before")
    @classmethod
    def _by_name(cls, given: Any) -> Any:
        given = {"name": given} if isinstance(given, str) else given
        if isinstance(given, dict) and isinstance(given.get("name"), str):
            return {**given, "name": given["name"].lower()}
        return given

    def method(self) -> AggregationMethod | None:
        """None for the mean."""
        return None if self.name == "mean" else _method_of(self)


@lru_cache(256)
def _method_of(aggregator: _AnyAggregator) -> AggregationMethod:
    """It is cached, since each contribution asks for it several times."""
    return METHODS[aggregator.name].model_construct(
        **aggregator.model_dump(exclude={"name"}, exclude_none=True)
    )


def _settings_of_every_method() -> dict[str, Any]:
    """Each is optional here, and `_filled` refuses those that the named method does not take."""
    fields = {}
    for method in METHODS.values():
        for name, field in method.model_fields.items():
            kind: Any = field.rebuild_annotation()
            fields[name] = (kind | None, Field(None, description=field.description))
    return fields


if TYPE_CHECKING:
    Aggregator = _AnyAggregator
else:
    Aggregator = create_model(
        "Aggregator",
        __base__=_AnyAggregator,
        __doc__="How a round's contributions become one.",
        **_settings_of_every_method(),
    )


def _within_limit(config: Any) -> Any:
    written = json.dumps(config, allow_nan=False, ensure_ascii=False, separators=(",", ":"))
    if len(written.encode()) > _MOST_CONFIG_BYTES:
        raise ValueError(f"it may have at most {_MOST_CONFIG_BYTES} bytes")
    return config


class Federation(Model):
    """How clients' contributions move the model. A change is merged into the present settings."""

    mode: Annotated[str, one_of(MODE_TRAITS)] = "rounds"
    quorum: Clients | None = Field(None, description="The number of contributions that closes a round.")
    min_clients: Clients | None = Field(
        None,
        description="The fewest distinct clients with which the deadline closes it. By default 2; under a "
        "robust aggregator, more than half the quorum and at least 3.",
    )
    deadline_s: Annotated[float, Field(gt=0, le=1e9)] | None = Field(
        None, description="Counted from a round's first contribution."
    )
    cohort: Cohort | None = Field(None, description="Who may contribute, unless a round has its own cohort.")
    aggregator: Annotated[Aggregator | None, plugged.READ, plugged.WRITE] = None
    privacy: Privacy | None = None
    staleness_exponent: Annotated[float, Field(ge=0, le=16)] | None = Field(
        None, description="A contribution that is s versions stale counts (1 + s)^-exponent; by default 0.5."
    )
    max_staleness: Count | None = Field(
        None, description="A contribution that is more versions behind gets 409; by default none does."
    )
    alpha: Annotated[float, Field(gt=0, le=1)] | None = Field(
        None, description="How far the model moves towards a client: by default 0.6 (async) or 0.1 (elastic)."
    )
    kept_replies: Annotated[int, Field(ge=1, le=10_000)] | None = Field(
        None, description="elastic: how many replies are kept for retries; by default 64 MiB, or 16 to 1,000."
    )
    config: Annotated[Any, AfterValidator(_within_limit)] = Field(
        None, description="Any JSON up to 64 KiB, for the sites. A change holds from the next round."
    )
    max_weight: Positive | None = Field(None, description="A larger weight counts as this one.")
    max_update_norm: Positive | None = Field(
        None, description="A longer delta, over all optimized tensors, is scaled down to this norm."
    )
    sample: Sample | None = None
    secure: Secure | None = switch("Secure aggregation.")

    @property
    def traits(self) -> ModeTraits:
        return MODE_TRAITS[self.mode]

    def method(self) -> AggregationMethod | None:
        """The robust aggregator, if there is one."""
        return self.aggregator.method() if self.aggregator else None

    @property
    def robust(self) -> bool:
        """Whether a round needs each of its contributions, rather than their sum."""
        return self.aggregator is not None and self.aggregator.name != "mean"

    @property
    def draws_in_secret(self) -> bool:
        """Whether no site can learn who else was drawn, which is what lets sampling lower ε."""
        return bool(self.privacy and self.sample and self.sample.rate and not self.secure)

    @property
    def least_clients(self) -> int:
        if self.secure:
            return self.secure.threshold or FEWEST_MEMBERS
        method = self.method()
        return method.least_clients if method else 1

    def damping(self, staleness: int) -> float:
        return float((1 + staleness) ** -(self.staleness_exponent or 0.0))

    def at_default(self) -> list[str]:
        """The settings whose values are their mode's defaults."""
        defaults = self.traits.defaults
        return [name for name in defaults if getattr(self, name) == defaults[name]]

    def merged(self, changes: Self, defaulted: Collection[str]) -> Self:
        """These settings with those that `changes` gives.

        A new mode keeps only the settings that it takes and that the user chose: not those in `defaulted`.
        """
        given = {name: getattr(changes, name) for name in changes.model_fields_set}
        if self.privacy and changes.privacy:
            given["privacy"] = self.privacy.merged(changes.privacy)
        mode = given.get("mode", self.mode)
        if mode == self.mode:
            return self.model_copy(update=given)
        dropped = self.traits.defaults.keys() - MODE_TRAITS[mode].defaults.keys()
        dropped -= {"privacy", "secure"}  # A mode that lacks them must be refused, and not turn them off.
        return self.model_copy(update=dict.fromkeys([*dropped, *defaulted]) | given)

    def resolved(self) -> Self:
        """These settings with their mode's defaults, if they fit together."""
        defaults = {mode: _OF_EVERY_MODE | traits.defaults for mode, traits in MODE_TRAITS.items()}
        filled = _filled(self, "mode", defaults, "federation")
        if self.traits.gathers and not isinstance(self.aggregator, plugged.Plugged):
            aggregator = self.aggregator or Aggregator()
            filled["aggregator"] = _filled(aggregator, "name", _AGGREGATOR_DEFAULTS, "federation.aggregator")
        if self.cohort:
            filled["cohort"] = list(dict.fromkeys(self.cohort))
        settings = self.parse(filled, "federation")
        settings._check()
        return settings

    def _check(self) -> None:
        name = self.aggregator.name if self.aggregator else ""
        if self.privacy:
            self.privacy.check()
            self._refuse("privacy weighs all clients alike and does its own clipping", *_LIMITS)
        if self.secure:
            self._check_secure(name)
        if self.sample:
            self._check_sample(self.sample)
        if self.robust and self.privacy:
            raise Invalid(f"federation.privacy needs the mean: its noise does not hide a client from {name}")
        if self.robust and self.quorum is None:
            raise Invalid(f"federation.quorum is required, since {name} holds each contribution in memory")
        if self.quorum is not None and self.quorum < self.least_clients:
            name = "secure aggregation" if self.secure else name
            raise Invalid(
                f"federation.quorum is {self.quorum}, and {name} needs at least {self.least_clients} "
                "clients with these settings"
            )
        if self.quorum is not None and self.quorum < (self.min_clients or 1):
            raise Invalid(f"federation.min_clients is {self.min_clients}, above the quorum of {self.quorum}")
        self.check_cohort(self.cohort, "federation.cohort")

    def _refuse(self, reason: str, *settings: str) -> None:
        for name in settings:
            if getattr(self, name) is not None:
                raise Invalid(f"federation.{name} cannot be used: {reason}")

    def _check_secure(self, aggregator: str) -> None:
        reason = "under secure aggregation the server sees no single update"
        self._refuse(reason, *_LIMITS)
        if self.robust:
            raise Invalid(f"federation.aggregator cannot be {aggregator}: {reason}")
        if self.privacy and self.privacy.adaptive_clip:
            raise Invalid(f"federation.privacy.adaptive_clip cannot be used: {reason}")
        if max(self.quorum or 0, self.min_clients or 0) > MOST_MEMBERS:
            raise Invalid(
                f"a secure round has at most {MOST_MEMBERS} sites; lower federation.quorum and min_clients, "
                "and serve a larger population with federation.sample"
            )

    def _check_sample(self, sample: Sample) -> None:
        if self.cohort == [] or (sample.rate and self.cohort is None):
            raise Invalid("federation.sample needs federation.cohort to name the clients that it draws from")
        if sample.count and self.cohort and sample.count > len(self.cohort):
            raise Invalid(f"federation.sample.count is {sample.count}, of a cohort of {len(self.cohort)}")
        if sample.count and sample.count < self.smallest_cohort:
            raise Invalid(
                f"federation.sample.count is {sample.count}, and a round needs {self.smallest_cohort}"
            )
        if self.draws_in_secret:
            reason = "a private round that is sampled by rate closes only at its deadline"
            self._refuse(f"{reason}, so that its timing tells nothing", "quorum", "min_clients")
            if self.deadline_s is None:
                raise Invalid(f"federation.deadline_s is required: {reason}")

    @property
    def smallest_cohort(self) -> int:
        return max(self.least_clients, self.min_clients or 1)

    def check_cohort(self, cohort: list[str] | None, where: str) -> None:
        """Refuses a cohort that could never close a round. An empty one holds the round until it is set."""
        least = self.smallest_cohort
        if cohort and len(set(cohort)) < least:
            raise Invalid(f"{where} names {len(set(cohort))} client(s), and a round needs at least {least}")
