"""The shapes of replies. They only document: the workers build the replies themselves."""

from typing import Any, Literal

from pydantic import BaseModel, Field

Tensors = dict[str, Any]
SecurePhase = Literal["keys", "shares", "update", "unmask"]


class Problem(BaseModel):
    """RFC 9457. A stale or existing session's problem also has its `version`."""

    type: str
    title: str
    status: int
    code: str = Field(description="Stable; for programs.")
    detail: str = Field(description="What was wrong and what would work; for people.")
    version: int | None = None


class Counters(BaseModel):
    version: int = Field(description="Counts changes of the parameters.")
    step: int = Field(description="Counts optimizer steps.")


class Written(Counters):
    replayed: bool = Field(False, description="The key was known, so nothing was applied this time.")
    applied_version: int | None = Field(None, description="With `replayed`: the version that the write made.")
    ignored_metrics: list[str] = Field([], description="The `metrics` that were not numbers.")


class Parameters(Counters):
    parameters: Tensors = {}
    rows: dict[str, list[int]] = {}


class Read(Parameters):
    tied: dict[str, str] = Field({}, description="The session's setting, if it has tied weights.")
    round: int | None = Field(None, description="In a federated session: the open round's number.")
    revision: str | None = Field(None, description="In a federated session: as in the status.")
    turn: str | None = Field(None, description="Likewise.")


class Stepped(Written, Parameters):
    lr: float
    gradient_norm: float = Field(description="Of all the gradients, before clipping.")


class Summary(Counters):
    name: str
    id: str
    created: float
    optimizer: str
    parameter_count: int
    state_bytes: int
    mode: str | None = Field(None, description="A federated session's mode.")


class Listed(Summary):
    updated: float
    damaged: bool = Field(False, description="Its summary cannot be read, so the other fields are blank.")


class SessionList(BaseModel):
    sessions: list[Listed]
    next: str | None = Field(description="Pass it as `after` for the next page.")


class TensorStatus(BaseModel):
    dtype: str
    shape: list[int]
    buffer: bool
    frozen: bool
    group: int | None


class SiteStatus(BaseModel):
    client: str
    applied_tag: str | None = Field(description="Of its last contribution that had one, and was applied.")
    waiting_tag: str | None = Field(description="Likewise, of its last one in the open round.")


class ContributionStatus(BaseModel):
    client: str
    weight: float | None = Field(description="null under secure aggregation.")
    staleness: int


class AbandonedRound(BaseModel):
    round: int
    time: float
    reason: str
    participants: list[str]


class SecureStatus(BaseModel):
    phase: SecurePhase
    threshold: int | None = Field(description="How many members must stay; null until they are fixed.")
    members: list[str]
    awaited: list[str] = Field(description="Those whose message the phase still waits for.")
    excluded: str | None = Field(description="A site that sits out, after rounds have failed in a row.")


class RoundStatus(BaseModel):
    """In a site's view, no list names another client."""

    number: int
    received: int | None = Field(description="Its contributions; null for a site after a secret draw.")
    quorum: int | None = Field(description="How many contributions close it.")
    min_clients: int = Field(description="The fewest distinct clients with which the deadline closes it.")
    once_each: bool = Field(description="Whether a client counts once.")
    most_each: int | None = Field(description="How many contributions a client may have in it, if limited.")
    opened: float | None = Field(description="Seconds since 1970, or null until its clock starts.")
    deadline: float | None = Field(description="Seconds since 1970. In a secure round, that of the phase.")
    clients: list[str] = Field(description="Those who have contributed.")
    contributions: list[ContributionStatus]
    cohort: list[str] | None = Field(description="Who may contribute, or null if anyone may.")
    missing: list[str] = Field(description="Who has not come, of the cohort or else of the round before.")
    last_abandoned: AbandonedRound | None
    secure: SecureStatus | None


class PrivacyStatus(BaseModel):
    epsilon: float | None = Field(description="Spent so far, at `delta`. If it is null, `note` says why.")
    epsilon_unsampled: float | None = Field(description="Against someone who knows each round's clients.")
    max_epsilon: float | None
    budget_spent: bool = Field(description="Whether the budget allows no further round.")
    delta: float
    clip_norm: float = Field(description="For the open round.")
    noise_multiplier: float
    rounds: int = Field(description="How many were paid for.")
    unnoised_rounds: int = Field(description="Of those, how many had no noise.")
    note: str | None


class Status(Summary, Written):
    revision: str = Field(description="Changes with the id, the settings, the tensors' names and the cohort.")
    turn: str = Field(description="Changes whenever a waiting site may have something new to do.")
    settings: dict[str, Any] = Field(description="Resolved, with every default filled in.")
    tensors: dict[str, TensorStatus]
    script_lr: float | None = Field(
        None, description="The last step's rate before `lr_scale`, if a script chose it."
    )
    schedule_factor: float | None = Field(description="What the schedule multiplies the next step's rate by.")
    last_rewind: dict[str, int] | None = Field(
        None, description="The `version` that it made, and `rewound_to`."
    )
    round: RoundStatus | None = Field(None, description="A federated session's open round.")
    privacy: PrivacyStatus | None = Field(None, description="The privacy spent so far.")
    config: Any = Field(None, description="`federation.config`, as it holds for the open round.")
    site: SiteStatus | None = Field(None, description="In a site's view.")


class Rewound(Written):
    rewound_to: int


class Label(BaseModel):
    label: str
    version: int
    created: float
    expires: float | None = Field(description="Seconds since 1970, or null for never.")


class LabelWithExtra(Label):
    extra: dict[str, Any]
    tensors: Tensors = {}


class ListedLabel(Label):
    extra_bytes: int


class Versions(Counters):
    versions: list[int] = Field(description="All that can be read, the current one last.")
    labels: list[ListedLabel]
    bytes: int = Field(description="What they hold in the store, beyond the current version and its log.")


class Record(BaseModel):
    version: int
    time: float
    step: int | None = None
    lr: float | None = None
    gradient_norm: float | None = None
    metrics: dict[str, float | None] = Field(description="null stands for a value that was not finite.")
    rewound_to: int | None = Field(None, description="The version that a rewind copied.")
    round: int | None = None
    participant_count: int | None = None
    participants: list[str] | None = Field(None, description="Absent above 256, as are the next two.")
    staleness: list[int] | int | None = Field(None, description="Of each participant, or of a plain step.")
    weights: list[float] | None = Field(None, description="Of each participant; absent under privacy.")
    selected: list[str] | None = Field(None, description="The participants that Krum or Bulyan kept.")
    left_out: dict[str, list[str]] | None = Field(
        None, description="By participant, the round's tensors that it did not send."
    )
    cut: list[str] | None = Field(None, description="Whose deltas `max_update_norm` cut, the longest first.")
    clip_norm: float | None = Field(None, description="The one that this round used, if it adapts.")
    evaluation: dict[str, float | None] | None = Field(None, description="The sites' weighted mean.")
    evaluation_count: int | None = Field(None, description="How many sites evaluated this version.")
    abandoned: list[dict[str, Any]] | None = Field(None, description="Rounds given up at this version.")


class History(BaseModel):
    history: list[Record]
    next: int | None = Field(description="Pass it as `after` for the next page.")


class Token(BaseModel):
    id: str
    client: str
    created: float
    expires: float | None = Field(description="Seconds since 1970, or null for never.")
    weight: float | None


class IssuedToken(Token):
    token: str = Field(description="Send it as `Authorization: Bearer`. It cannot be shown again.")


class Tokens(BaseModel):
    tokens: list[Token]


class Catalog(BaseModel):
    optimizers: list[dict[str, Any]]
    schedules: list[dict[str, Any]]


class Worker(BaseModel):
    id: str
    device: str
    memory_bytes: int
    resident_bytes: int
    sessions: int
    queue_depth: int
    batch_size: float = Field(description="The mean number of writes in a launch.")
    heartbeat_age_s: float
    draining: bool = Field(description="It is shutting down, and takes no new work.")


class Workers(BaseModel):
    workers: list[Worker]


class Storage(BaseModel):
    blobs: str = Field(description="Where large bodies go: redis, folder or s3.")
    redis_used_bytes: int
    redis_free_bytes: int | None = Field(
        description="Below `maxmemory` on the fullest master; null with none."
    )
    disk_free_bytes: int | None = Field(description="For the blob folder and the built-in Redis, if any.")


class Health(BaseModel):
    status: str
