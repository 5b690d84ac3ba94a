"""The `federation` settings, as users write them."""

from collections.abc import Collection
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from gradwire.errors import Invalid
from gradwire_workers.runtime.schema import Count, Model

MOST_CLIENTS = 100_000

ClientName = Annotated[str, Field(min_length=1, max_length=200)]
Cohort = Annotated[list[ClientName], Field(max_length=MOST_CLIENTS)]
Clients = Annotated[int, Field(ge=1, le=MOST_CLIENTS)]

# The settings that each aggregator and each mode takes, with their defaults.
_AGGREGATORS: dict[str, dict[str, Any]] = {
    "mean": {},
    "median": {},
    "trimmed_mean": {"trim": 0.2},
    "krum": {"attackers": 1, "keep": 1},
    "bulyan": {"attackers": 1},
}
_GATHERING: dict[str, Any] = {
    "quorum": None,
    "min_clients": None,
    "deadline_s": None,
    "aggregator": {},
    "privacy": None,
}
_STALE = {"staleness_exponent": 0.5, "max_staleness": None}
_MODES: dict[str, dict[str, Any]] = {
    "rounds": {**_GATHERING, "cohort": None},
    "buffered": {**_GATHERING, **_STALE, "quorum": 10, "cohort": None},
    "async": {**_STALE, "alpha": 0.6},
    "elastic": {"alpha": 0.1, "kept_replies": None},
}


def _filled(model: Model, kind: str, table: dict[str, dict[str, Any]], where: str) -> dict[str, Any]:
    """The model's settings over the defaults of its kind. One that only other kinds take is refused."""
    given = model.model_dump(exclude_none=True)
    choice = given.pop(kind)
    for name in given.keys() - table[choice].keys():
        takers = " and ".join(other for other in table if name in table[other])
        raise Invalid(f"{where}.{name} is a setting of {takers}, and means nothing to {choice}")
    return {kind: choice, **table[choice], **given}


class Aggregator(Model):
    """How a round's contributions become one."""

    name: Literal["mean", "median", "trimmed_mean", "krum", "bulyan"] = "mean"
    trim: Annotated[float, Field(ge=0, lt=0.5)] | None = Field(
        None, description="trimmed_mean: the share of values cut from each end; by default 0.2."
    )
    attackers: Annotated[int, Field(ge=0, le=MOST_CLIENTS)] | None = Field(
        None, description="krum and bulyan: how many bad clients a round may hold; by default 1."
    )
    keep: Clients | None = Field(None, description="krum: how many are averaged. Above 1, it is Multi-Krum.")

    @model_validator(mode="before")
    @classmethod
    def _by_name(cls, given: Any) -> Any:
        given = {"name": given} if isinstance(given, str) else given
        if isinstance(given, dict) and isinstance(given.get("name"), str):
            return {**given, "name": given["name"].lower()}
        return given

    @property
    def least_clients(self) -> int:
        """The fewest contributions for which its guarantee holds."""
        attackers = self.attackers or 0
        needed = {"krum": 2 * attackers + 3, "bulyan": 4 * attackers + 3}.get(self.name, 1)
        return max(needed, self.keep or 1)


class Privacy(Model):
    """Central differential privacy for whole clients."""

    clip_norm: float = Field(gt=0, le=1e30, description="The largest L2 norm of one client's delta.")
    noise_multiplier: float = Field(
        ge=0, le=1e6, description="The standard deviation of the noise on the sum, over `clip_norm`."
    )
    delta: float = Field(1e-5, ge=1e-100, lt=1, description="The δ at which the status gives ε.")


class Federation(Model):
    """How clients' contributions move the model. A change is merged into the present settings."""

    mode: Literal["rounds", "buffered", "async", "elastic"] = "rounds"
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
    aggregator: Aggregator | None = None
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

    @property
    def gathers(self) -> bool:
        """Whether contributions wait in a round, rather than move the model at once."""
        return self.mode in ("rounds", "buffered")

    @property
    def robust(self) -> bool:
        """Whether a round needs each of its contributions, rather than their sum."""
        return self.aggregator is not None and self.aggregator.name != "mean"

    @property
    def least_clients(self) -> int:
        return self.aggregator.least_clients if self.aggregator else 1

    def damping(self, staleness: int) -> float:
        return float((1 + staleness) ** -(self.staleness_exponent or 0.0))

    def at_default(self) -> list[str]:
        """The settings whose values are their mode's defaults."""
        defaults = _MODES[self.mode]
        return [name for name in defaults if getattr(self, name) == defaults[name]]

    def merged(self, changes: Self, defaulted: Collection[str]) -> Self:
        """These settings with those that `changes` gives.

        A new mode keeps only the settings that it takes and that the user chose: not those in `defaulted`.
        """
        given = {name: getattr(changes, name) for name in changes.model_fields_set}
        if self.privacy and changes.privacy:
            given["privacy"] = self.privacy.model_copy(update=changes.privacy.model_dump(exclude_unset=True))
        mode = given.get("mode", self.mode)
        if mode == self.mode:
            return self.model_copy(update=given)
        dropped = _MODES[self.mode].keys() - _MODES[mode].keys() - {"privacy"}
        return self.model_copy(update=dict.fromkeys([*dropped, *defaulted]) | given)

    def resolved(self) -> Self:
        """These settings with their mode's defaults, if they fit together."""
        filled = _filled(self, "mode", _MODES, "federation")
        if self.gathers:
            aggregator = self.aggregator or Aggregator()
            filled["aggregator"] = _filled(aggregator, "name", _AGGREGATORS, "federation.aggregator")
        if self.cohort:
            filled["cohort"] = list(dict.fromkeys(self.cohort))
        settings = self.parse(filled, "federation")
        settings._check()
        return settings

    def _check(self) -> None:
        name = self.aggregator.name if self.aggregator else ""
        if self.robust and self.privacy:
            raise Invalid(f"federation.privacy needs the mean: its noise does not hide a client from {name}")
        if self.robust and self.quorum is None:
            raise Invalid(f"federation.quorum is required, since {name} holds each contribution in memory")
        if self.quorum is not None and self.quorum < self.least_clients:
            raise Invalid(
                f"federation.quorum is {self.quorum}, and {name} needs at least {self.least_clients} "
                "clients with these settings"
            )
        if self.quorum is not None and self.quorum < (self.min_clients or 1):
            raise Invalid(f"federation.min_clients is {self.min_clients}, above the quorum of {self.quorum}")
        self.check_cohort(self.cohort, "federation.cohort")

    def check_cohort(self, cohort: list[str] | None, where: str) -> None:
        """Refuses a cohort that could never close a round. An empty one holds the round until it is set."""
        least = max(self.least_clients, self.min_clients or 1)
        if cohort and len(set(cohort)) < least:
            raise Invalid(f"{where} names {len(set(cohort))} client(s), and a round needs at least {least}")
