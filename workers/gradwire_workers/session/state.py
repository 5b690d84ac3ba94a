"""A session's metadata. It is immutable; the arrays that go with it are in `Arrays`."""

import math

import msgspec

from gradwire.dtypes import BY_CODE, FLOATS, DType
from gradwire.errors import Invalid
from gradwire_workers.rules import Progress
from gradwire_workers.schema import quoted, suggestion
from gradwire_workers.session.policy import Policy, policy_of

FORMAT = 1
_TENSOR_OVERHEAD_BYTES = 512


class TensorInfo(msgspec.Struct, frozen=True, array_like=True, gc=False):
    code: str  # the dtype that it came in, and goes back in
    shape: tuple[int, ...]
    buffer: bool
    group: int  # an index into the policy's rules

    @property
    def dtype(self) -> DType:
        return BY_CODE[self.code]

    @property
    def master(self) -> DType:
        """The dtype that it is kept in: small updates would vanish in a 16-bit float."""
        return FLOATS["F32"] if self.code in ("F16", "BF16") else BY_CODE[self.code]


class Session(msgspec.Struct, frozen=True):
    """The names of these fields are part of the stored format."""

    id: str = ""  # tells this session from earlier ones of the same name
    created: float = 0.0
    settings: str = ""  # resolved, as JSON
    origin: str = ""  # the settings at creation, which `if_exists=keep` compares
    version: int = 0
    step: int = 0
    tensors: dict[str, TensorInfo] = {}
    progress: dict[str, Progress] = {}
    schedule_memory: dict[str, float] = {}

    @property
    def policy(self) -> Policy:
        return policy_of(self.settings)

    def info(self, field: str, name: str) -> TensorInfo:
        """The tensor that `field` of a request names."""
        if name in self.tensors:
            return self.tensors[name]
        if not self.tensors:
            raise Invalid(f"{field} names {quoted(name)}, but the session has no parameters yet; send them")
        raise Invalid(f"{field} names an unknown tensor {quoted(name)}; {suggestion(name, self.tensors)}")

    def footprint(self) -> int:
        """The bytes that a worker needs for this session, once all its state exists."""
        rules, total = self.policy.rules, 0
        for info in self.tensors.values():
            slots = {} if info.buffer else rules[info.group].slots(info.shape)
            elements = math.prod(info.shape) + sum(math.prod(slot.shape) for slot in slots.values())
            total += elements * info.master.itemsize + _TENSOR_OVERHEAD_BYTES
        return total
