"""What a write does to the arrays. Live writes and replay both apply these; they are part of the log."""

from functools import lru_cache

import msgspec

from gradwire.dtypes import FLOATS, LARGEST
from gradwire_workers.backends import Array, Backend, Update
from gradwire_workers.rules import Slot, from_key
from gradwire_workers.session import precision
from gradwire_workers.session.arrays import Arrays, Inputs, Pending, state_name
from gradwire_workers.session.effects import average, noise
from gradwire_workers.session.effects.backlog import Recall
from gradwire_workers.session.effects.federated import Accumulate, KeepContribution, KeepPulls, Release
from gradwire_workers.session.effects.labels import DropExtras, KeepExtra
from gradwire_workers.session.effects.masked import AddMasked
from gradwire_workers.session.state import Session
from gradwire_workers.session.strip import Strip, StripUpdate

_LIMITS = {code: LARGEST[dtype] for code, dtype in FLOATS.items()}


class Assign(msgspec.Struct, tag="assign", omit_defaults=True):
    """Copies a field of the body into the same field of the arrays.

    A client that holds its weights in a narrow dtype sends them back rounded. With `echo`, an element that
    is only the master, rounded, keeps the master. `reply_code` names one more dtype that it may have used.
    """

    field: str
    echo: bool = False
    reply_code: str | None = None

    def apply(self, session: Session, arrays: Arrays, inputs: Inputs) -> Pending:
        stored = arrays[self.field]
        given = inputs[self.field]
        for name, source in inputs.on_device(self.field, session).items():
            target = stored.get(name)
            if target is None or target.shape != source.shape:
                target = arrays.backend.full(source.shape, 0, source.dtype)
                stored[name] = target
            elif self.echo and target.dtype in LARGEST:
                held = {session.tensors[name].dtype, given[name].dtype, FLOATS.get(self.reply_code or "")}
                narrow = [d for d in LARGEST if d in held and d.itemsize < target.dtype.itemsize]
                source = precision.keep_master_where_unchanged(arrays.backend, target, source, narrow)
            target[...] = source
        return []


class Clear(msgspec.Struct, tag="clear"):
    """Drops all the arrays but those of labels."""

    def apply(self, session: Session, arrays: Arrays, inputs: Inputs) -> Pending:
        for field in set(arrays) - {"labels"}:
            arrays[field].clear()
        arrays.drop_strip()
        return []


@lru_cache(4096)
def _slots(rule: str, shape: tuple[int, ...]) -> list[tuple[str, Slot]]:
    """Each slot, with the prefix that its arrays have before their tensor's name."""
    return [(state_name(name, ""), slot) for name, slot in from_key(rule).slots(shape).items()]


class TensorGroup(msgspec.Struct, array_like=True):
    """Tensors that take the same update. The scalars are logged, so replay depends on no maths library."""

    rule: str
    scalars: tuple[float, ...]
    names: list[str]


class Step(msgspec.Struct, tag="step", omit_defaults=True):
    """Applies the body's gradients. `scales` are the factors of norm clipping."""

    groups: list[TensorGroup] = msgspec.field(name="cohorts")
    clip_value: float | None = None
    scales: dict[str, float] = {}
    noise_sigma: float = msgspec.field(default=0.0, name="sigma")
    noise_sigma_in_format_1: float = msgspec.field(default=0.0, name="noise_sigma")
    noise_seed: tuple[int, ...] = ()
    average_share: float = 0.0

    def apply(self, session: Session, arrays: Arrays, inputs: Inputs) -> Pending:
        strip = arrays.make_strip(session, inputs)
        whole = self._as_one(strip, arrays, inputs) if strip else None
        return [("", whole)] if whole else self._one_by_one(session, arrays, inputs)

    def _as_one(self, strip: Strip, arrays: Arrays, inputs: Inputs) -> StripUpdate | None:
        """One update for all the strip's tensors, if they take the same elementwise one and have state."""
        group = self.groups[0]
        rule = from_key(group.rule)
        scales = set(self.scales.values())
        if len(self.groups) > 1 or len(scales) > 1 or self.noise_sigma or rule.has_stages or not rule.exact:
            return None
        prefixes = [prefix for prefix, _ in _slots(group.rule, strip.info.shape)]
        if self.average_share:
            prefixes.append(average.average_name(""))
        state = [strip.joined(arrays["state"], prefix) for prefix in prefixes]
        if any(array is None for array in state):
            return None
        mean = state.pop() if self.average_share else None
        return StripUpdate(
            rule,
            group.scalars,
            strip.joined(arrays["parameters"]),
            inputs.strip_on_device(strip),
            tuple(state),
            _LIMITS[strip.info.code],
            self.clip_value,
            next(iter(scales), None),
            average=mean,
            average_share=self.average_share,
            strip=strip,
        )

    def _one_by_one(self, session: Session, arrays: Arrays, inputs: Inputs) -> Pending:
        gradients = inputs.on_device("gradients", session)
        parameters = arrays["parameters"]
        state = arrays["state"]
        pending = []
        sparse = inputs["rows"]
        scales = self.scales
        noises = self._noises(arrays.backend, gradients)
        for group in self.groups:
            rule = from_key(group.rule)
            for name in group.names:
                parameter = parameters[name]
                gradient = gradients[name]
                slots = []
                for prefix, slot in _slots(group.rule, parameter.shape):
                    array = state.get(prefix + name)
                    if array is None or array.shape != slot.shape:
                        array = arrays.backend.new_state(slot, parameter)
                        state[prefix + name] = array
                    slots.append(array)
                limit = _LIMITS[session.tensors[name].code]
                update = Update(
                    rule,
                    group.scalars,
                    parameter,
                    gradient,
                    tuple(slots),
                    limit,
                    self.clip_value,
                    scales.get(name),
                    noises.get(name),
                    step=arrays,
                )
                if sparse:
                    update.rows = inputs.rows(name)
                if self.average_share:
                    average.attach(update, arrays, name, self.average_share)
                pending.append((name, update))
        return pending

    def _noises(self, backend: Backend, gradients: dict[str, Array]) -> dict[str, Array]:
        if self.noise_sigma:
            return noise.draw(backend, gradients, self.noise_sigma, self.noise_seed)
        if self.noise_sigma_in_format_1:
            return noise.draw_in_format_1(backend, gradients, self.noise_sigma_in_format_1, self.noise_seed)
        return {}


Effect = (
    Assign
    | Clear
    | Step
    | average.DropAverages
    | Recall
    | Accumulate
    | AddMasked
    | KeepContribution
    | KeepPulls
    | Release
    | KeepExtra
    | DropExtras
)
