"""A log entry: the change to a session's metadata, and the effects on its arrays."""

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import astuple

from gradwire.dtypes import Tensor
from gradwire.errors import NotFinite
from gradwire_workers.rules import from_key
from gradwire_workers.runtime.schema import quoted
from gradwire_workers.session.arrays import FIELDS, Arrays, Inputs, Pending, state_name
from gradwire_workers.session.effects.average import average_name
from gradwire_workers.session.effects.federated import KeepPulls
from gradwire_workers.session.effects.step import Assign, Effect, Step
from gradwire_workers.session.participants import Participants, decoded
from gradwire_workers.session.state import Session
from gradwire_workers.session.strip import StripUpdate

_TYPES = {field.name: field.type for field in msgspec.structs.fields(Session)}


class Entry(msgspec.Struct, omit_defaults=True):
    """`changes` replace fields of the session and `merges` add to its mappings.

    The body's untagged tensors belong to `field`.
    """

    changes: dict[str, Any] = {}
    merges: dict[str, dict[Any, Any]] = {}
    effects: list[Effect] = []
    field: str = "parameters"

    @classmethod
    def between(cls, old: Session, new: Session, effects: list[Effect], field: str = "parameters") -> Entry:
        entry = cls({}, {}, effects, field)
        for name, before, after in zip(_TYPES, astuple(old), astuple(new), strict=True):
            if after is before:
                continue
            if isinstance(after, Participants):
                if (added := after.added_to(before)) is None:
                    entry.changes[name] = dict(after)
                else:
                    entry.merges[name] = added
            elif isinstance(after, dict) and before.keys() <= after.keys():
                entry.merges[name] = {k: v for k, v in after.items() if before.get(k) is not v}
            else:
                entry.changes[name] = after
        return entry

    def after(self, session: Session) -> Session:
        """The metadata that follows `session`, for an entry read from the log."""
        changes = {name: _typed(name, value) for name, value in self.changes.items()}
        for name, value in self.merges.items():
            changes[name] = getattr(session, name) | _typed(name, value)
        return msgspec.structs.replace(session, **changes)


def _typed(name: str, value: Any) -> Any:
    return msgspec.convert(value, _TYPES[name], dec_hook=decoded)


def apply_effects(session: Session, effects: Sequence[Effect], arrays: Arrays, inputs: Inputs) -> Pending:
    """Applies effects under the metadata that results from their write. The caller runs what is returned."""
    return [work for effect in effects for work in effect.apply(session, arrays, inputs)]


def require_finite(pending: Pending, finite: Sequence[bool]) -> None:
    if not all(finite):
        name, update = pending[list(finite).index(False)]
        if isinstance(update, StripUpdate):
            name = update.strip.first_not_finite(update)
        raise NotFinite(
            f"this step would overflow tensor {quoted(name)} or its optimizer state, or make it NaN; "
            "lower the rate or clip the gradient"
        )


def snapshot(session: Session, arrays: Arrays, only: Sequence[str] = FIELDS) -> tuple[Entry, Tensor]:
    """The entry and body that make this session out of nothing."""
    chosen = {field: arrays[field] for field in arrays if field in only}
    return Entry.between(Session(), session, [*map(Assign, chosen)]), arrays.export({}, chosen)[0]


def reproducible(effects: Sequence[Effect]) -> bool:
    """Whether every backend would make the same bits from these effects."""
    steps = (effect for effect in effects if isinstance(effect, Step))
    return all(from_key(group.rule).exact for step in steps for group in step.groups)


def results(
    effects: Sequence[Effect], arrays: Arrays, inputs: Inputs, pending: Pending
) -> tuple[list[Effect], Tensor]:
    """Effects and a body that record what a step made, for one that is not reproducible."""
    assigned = [effect.field for effect in effects if isinstance(effect, Assign)]
    touched = {field: {name: arrays[field][name] for name in inputs[field]} for field in assigned}
    for name, update in pending:
        touched.setdefault("parameters", {})[name] = update.parameter
        for slot, array in zip(update.rule.slots(update.parameter.shape), update.state, strict=True):
            touched.setdefault("state", {})[state_name(slot, name)] = array
        if update.average is not None:
            touched.setdefault("state", {})[average_name(name)] = update.average
    for effect in effects:
        if isinstance(effect, KeepPulls):
            touched["held"] = {key: arrays["held"][key] for key in effect.written(inputs)}
    others = [effect for effect in effects if not isinstance(effect, Assign | Step | KeepPulls)]
    return [*others, *map(Assign, touched)], arrays.export({}, touched)[0]
