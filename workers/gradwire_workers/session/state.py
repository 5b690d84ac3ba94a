"""A session's metadata. It is immutable; the arrays that go with it are in `Arrays`."""

import math

import msgspec
import xxhash

from gradwire.dtypes import BY_CODE, FLOATS, DType
from gradwire.errors import Conflict, Invalid
from gradwire_workers.federation.settings import Federation
from gradwire_workers.rules import Progress
from gradwire_workers.runtime.schema import quoted, suggestion
from gradwire_workers.session import secure
from gradwire_workers.session.participants import Participants
from gradwire_workers.session.policy import Policy, policy_of

FORMAT = 2
TENSOR_OVERHEAD_BYTES = 512
_KEPT_REPLY_BYTES = 64 << 20
_MASTERS = BY_CODE | {code: FLOATS["F32"] for code, dtype in FLOATS.items() if dtype.itemsize < 4}
_MASTERS |= {"F8_E8M0": FLOATS["F32"], "F4": BY_CODE["U8"]}  # A GPU's arrays cannot have these dtypes.


class TensorInfo(msgspec.Struct, frozen=True, array_like=True, gc=False):
    code: str  # the dtype that it came in, and goes back in
    shape: tuple[int, ...]
    buffer: bool
    group: int  # an index into the policy's rules
    frozen: bool = False

    @property
    def optimized(self) -> bool:
        return not self.buffer and not self.frozen

    @property
    def dtype(self) -> DType:
        return BY_CODE[self.code]

    @property
    def master(self) -> DType:
        """The dtype that it is kept in: small updates would vanish in a narrower float."""
        return _MASTERS[self.code]


class Round(msgspec.Struct, frozen=True):
    number: int = 1
    opened: float = 0.0  # when its clock started, which is usually at its first contribution
    unit: float = 0.0  # `weight` and the sums count in multiples of this weight
    weight: float = 0.0  # of all its contributions
    closing: bool = False  # the owner has asked to close it
    unclipped: float = 0.0  # under privacy, how many contributions were within the norm


class Draw(msgspec.Struct, frozen=True):
    """The cohort that the server drew for the open round."""

    cohort: list[str]
    # These two are set only for a secret draw.
    expected: float | None = None  # the rate times the population
    rate: float = 1.0  # what the round is charged at: 1 once its cohort has been set by hand


class Abandoned(msgspec.Struct, frozen=True):
    round: int
    time: float
    reason: str
    participants: list[str]


class Label(msgspec.Struct, frozen=True):
    version: int
    created: float
    expires: float | None
    extra_bytes: int  # The size of its array in the `labels` field, or 0 if it has none.


class Keeping(msgspec.Struct, frozen=True):
    """How far back the `keep` setting reaches. It cannot keep what had gone when it was set."""

    since: int = 0  # the version at which it was set
    inherited: list[int] = []  # the older ones that it then took over


class Session(msgspec.Struct, frozen=True):
    """The names of these fields are part of the stored format."""

    id: str = ""  # tells this session from earlier ones of the same name
    created: float = 0.0
    settings: str = ""  # resolved, as JSON
    origin: str = ""  # the settings at creation, which `if_exists=keep` compares
    created_in_format: int = 1
    revisions: int = 0  # how often the settings, the tensors' names or the cohort have changed
    version: int = 0
    step: int = 0
    tensors: dict[str, TensorInfo] = {}
    progress: dict[str, Progress] = {}
    schedule_memory: dict[str, float] = {}
    # The open round is several fields, so that a contribution logs only what it changes.
    round: Round = Round()
    participants: Participants = Participants()
    round_names: list[str] = []  # the tensors that any of its contributions held
    cohort: list[str] | None = None  # this round's own, in place of the setting
    previous_clients: list[str] = []  # those of the round before
    abandoned: Abandoned | None = None  # the latest
    draw: Draw | None = None
    round_config: str | None = None  # as JSON, if the setting has changed since the round opened
    applied_tags: dict[str, str] = {}  # by client, the tag of its last contribution that was applied
    spent: dict[str, int] = {}  # rounds, by the key of their charge
    found_noise: float | None = None  # the noise multiplier for `privacy.rounds`
    adapted_clip_norm: float | None = None
    is_budget_spent: bool = False
    secure_progress: secure.Progress = secure.Progress()
    secure_keys: dict[str, secure.Keys] = {}
    secure_shares: dict[str, dict[str, secure.Dealt]] = {}  # by dealer, then by recipient
    secure_revealed: dict[str, dict[str, bytes]] = {}  # by the site that revealed them, then by dealer
    secure_left: list[str] = []
    secure_trouble: secure.Trouble = secure.Trouble()
    replies: dict[str, tuple[int, str]] = {}  # the version and client of each held elastic reply, by slot
    labels: dict[str, Label] = {}
    labels_expire: float = 0.0  # when the first of them does, or 0
    keeping: Keeping = Keeping()
    rewinds: dict[int, int] = {}  # by the version that each made, oldest first, the one that it copied
    script_lr: float | None = None  # the last step's rate before `lr_scale`, if a script chose it

    @property
    def policy(self) -> Policy:
        return policy_of(self.settings)

    def federation(self) -> Federation:
        if federation := self.policy.settings.federation:
            return federation
        raise Conflict('the session is not federated; give it settings such as {"federation": {"quorum": 2}}')

    def revision(self) -> str:
        """Changes with all that decides whether and how a client contributes, apart from the version.

        It is made from a count, because a digest of the cohort would let a site test guesses at its names.
        """
        return xxhash.xxh3_64_hexdigest(f"{self.id}:{self.revisions}".encode())

    def turn(self) -> str:
        """Changes whenever a waiting site may have something to do, and not with each contribution."""
        version = self.version if self.policy.settings.federation else 0
        seen = f"{self.id}:{self.revisions}:{version}:{self.round.number}:{self.secure_progress.phase}"
        return xxhash.xxh3_64_hexdigest(seen.encode())

    @property
    def is_round_open(self) -> bool:
        return bool(self.participants or self.round.opened)

    def with_empty_round(self, number: int) -> Session:
        """The session without anything that a client has sent to its open round."""
        return msgspec.structs.replace(
            self,
            round=Round(number),
            participants=Participants(),
            round_names=[],
            round_config=None,
            secure_progress=secure.Progress(),
            secure_keys={},
            secure_shares={},
            secure_revealed={},
            secure_left=[],
        )

    def kept_replies(self) -> int:
        """How many elastic replies the session keeps for retries."""
        fitting = _KEPT_REPLY_BYTES // max(1, self.contribution_bytes())
        return self.federation().kept_replies or min(max(fitting, 16), 1000)

    def info(self, field: str, name: str) -> TensorInfo:
        """The tensor that `field` of a request names."""
        if name in self.tensors:
            return self.tensors[name]
        if not self.tensors:
            raise Invalid(f"{field} names {quoted(name)}, but the session has no parameters yet; send them")
        raise Invalid(f"{field} names an unknown tensor {quoted(name)}; {suggestion(name, self.tensors)}")

    def contribution_bytes(self, itemsize: int = 0) -> int:
        """The bytes of one whole contribution, in the masters' dtypes unless `itemsize` is given."""
        moving = [info for info in self.tensors.values() if not info.frozen]
        sizes = (math.prod(info.shape) * (itemsize or info.master.itemsize) for info in moving)
        return sum(sizes) + len(moving) * TENSOR_OVERHEAD_BYTES
