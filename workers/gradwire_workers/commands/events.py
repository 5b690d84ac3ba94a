"""The audit trail: which events a write makes."""

import hashlib
from typing import Any

import msgspec

from gradwire_workers.commands.decision import Decision, Request
from gradwire_workers.session.state import Session

Event = dict[str, Any]

_MOST_VALUE_BYTES = 4096
_SOURCES = {"create": None, "restore": "checkpoint", "restore_backup": "backup"}
# In a session that is not federated these are the training itself, which the history records.
_CHANGES_OF_THE_MODEL = {"step": "stepped", "set_parameters": "parameters_set"}


def by_owner(kind: str, **facts: Any) -> Event:
    return {"type": kind, "by": "owner", **facts}


def of_write(before: Session, request: Request[Any], decision: Decision) -> list[Event]:
    """`before` is empty for a session that the write creates."""
    after = decision.session
    verb = request.command.verb
    events = []
    if verb in _SOURCES:
        events.append(_creation(after, request))
    elif after.settings != before.settings and (changes := _changes(before, after)):
        events.append(by_owner("settings_changed", changes=changes))
    if verb in _CHANGES_OF_THE_MODEL and after.policy.settings.federation:
        events.append(by_owner(_CHANGES_OF_THE_MODEL[verb]))
    if verb == "load":
        events.append(by_owner("checkpoint_loaded"))
    if verb == "round" and request.fields.action == "close":
        events.append(by_owner("round_closed", round=before.round.number))
    if verb == "round" and request.fields.action is None:
        events.append(by_owner("cohort_set", round=after.round.number, cohort=_brief(after.cohort)))
    if verb not in _SOURCES and after.abandoned and after.abandoned is not before.abandoned:
        by = "owner" if verb in ("round", "rewind") else "server"
        facts = {"round": after.abandoned.round, "reason": after.abandoned.reason[:_MOST_VALUE_BYTES]}
        events.append({"type": "round_abandoned", "by": by, **facts})
    if verb == "rewind":
        events.append(by_owner("rewound", rewound_to=after.rewinds[after.version]))
    if after.draw and (before.draw is None or after.draw.cohort is not before.draw.cohort):
        facts = {"round": after.round.number, "cohort": _brief(after.draw.cohort)}
        events.append({"type": "cohort_drawn", "by": "server", **facts})
    return [event | {"version": after.version} for event in events]


def _creation(session: Session, request: Request[Any]) -> Event:
    forked_from = request.command.origin or None
    source = "fork" if forked_from else _SOURCES[request.command.verb]
    settings = {name: _brief(value) for name, value in _flat_settings(session).items() if value is not None}
    return by_owner("created", source=source, forked_from=forked_from, step=session.step, settings=settings)


def _flat_settings(session: Session) -> dict[str, Any]:
    """With the fields of the merged settings under dotted names, such as `federation.quorum`."""
    settings = session.policy.shown()
    for merged in ("optimizer", "federation", "federation.privacy"):
        fields = settings.pop(merged, None) or {}
        settings |= {f"{merged}.{name}": value for name, value in fields.items()}
    return settings


def _changes(before: Session, after: Session) -> dict[str, Any]:
    old = _flat_settings(before)
    new = _flat_settings(after)
    changed = [name for name in old | new if old.get(name) != new.get(name)]
    return {name: {"old": _brief(old.get(name)), "new": _brief(new.get(name))} for name in changed}


def _brief(value: Any) -> Any:
    """A long value gives way to its size and digest, so that the trail's size has a bound."""
    written = msgspec.json.encode(value)
    if len(written) > _MOST_VALUE_BYTES:
        return {"omitted_bytes": len(written), "sha256": hashlib.sha256(written).hexdigest()}
    return value
