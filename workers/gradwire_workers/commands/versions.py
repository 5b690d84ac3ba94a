"""Labels, and finding the version that a request names."""

import bisect
from typing import Any

import numpy as np
from msgspec.structs import replace

from gradwire import codec
from gradwire.errors import Conflict, Gone, Invalid, NotFound, TooLarge
from gradwire_workers.commands import checks, requests
from gradwire_workers.commands.decision import Decision, Request
from gradwire_workers.commands.messages import Reply
from gradwire_workers.runtime.schema import quoted, suggestion
from gradwire_workers.session import kept
from gradwire_workers.session.effects.labels import DropExtras, KeepExtra
from gradwire_workers.session.state import Label, Session

MOST_LABELS = 1000


def number(session: Session, version: int | str | None, now: float) -> int:
    """The version that a number or a label stands for, whether or not it is kept. None is the current one."""
    if isinstance(version, str):
        labels = {name: label for name, label in session.labels.items() if not _has_expired(label, now)}
        if version not in labels:
            raise Gone(f"there is no label {quoted(version)}; {suggestion(version, labels)}", nearest=[])
        return labels[version].version
    if version is not None and version > session.version:
        raise Invalid(f"version is {version}, but the session is only at version {session.version}")
    return session.version if version is None else version


def kept_number(session: Session, version: int | str | None, now: float) -> int:
    """`number`, for a version that must be the current one or be kept."""
    if not session.tensors:
        raise Conflict("the session has no parameters yet, and so no version")
    found = number(session, version, now)
    if found == session.version or isinstance(version, str):
        return found
    known = [*kept.older(session), session.version]
    place = bisect.bisect_left(known, found)
    if known[place] != found:
        nearest = known[max(0, place - 1) : place + 1]
        raise Gone(
            f"version {found} is not kept; the nearest: {' and '.join(map(str, nearest))}. A label or the "
            "`keep` setting keeps a version",
            nearest=nearest,
        )
    return found


def is_current(session: Session, version: int | str | None) -> bool:
    label = session.labels.get(str(version))
    return session.version == (label.version if label else version)


def keep(session: Session, request: Request[requests.KeepVersion]) -> Decision:
    fields = request.fields
    name = request.command.label
    checks.require_same(session, fields.session_id)
    version = kept_number(session, fields.version, request.now)
    old = session.labels.get(name)
    if old is None and len(session.labels) >= MOST_LABELS:
        raise TooLarge(f"a session has at most {MOST_LABELS} labels; delete some, or use `keep.every`")
    body = request.inputs.source if fields.extra or request.inputs["tensors"] else None
    expires = None if fields.ttl_s is None else request.now + fields.ttl_s
    label = Label(version, request.now, expires, 0 if body is None else body.size)
    decision = Decision(_with_labels(session, session.labels | {name: label}), outcome=_shown(name, label))
    if body is not None:
        decision.effects.append(KeepExtra(name))
    elif old and old.extra_bytes:
        decision.effects.append(DropExtras([name]))
    if old is None:
        decision.free_states = 2  # Once the log has moved on, the version is a state of its own.
    return decision


def let_go(session: Session, request: Request[requests.NoFields]) -> Decision:
    _label(session, request)
    decision = _without(session, [request.command.label])
    decision.status = 204
    return decision


def expire(session: Session, request: Request[requests.Expire]) -> Decision:
    """Expiry is a write, so that workers whose clocks differ still agree on what is kept."""
    at = request.fields.at
    return _without(session, [name for name, label in session.labels.items() if _has_expired(label, at)])


def _has_expired(label: Label, now: float) -> bool:
    return label.expires is not None and label.expires <= now


def _without(session: Session, names: list[str]) -> Decision:
    labels = {name: label for name, label in session.labels.items() if name not in names}
    with_extras = [name for name in names if session.labels[name].extra_bytes]
    return Decision(
        _with_labels(session, labels), [DropExtras(with_extras)] if with_extras else [], free_states=0
    )


def _with_labels(session: Session, labels: dict[str, Label]) -> Session:
    first = min((label.expires for label in labels.values() if label.expires), default=0.0)
    return replace(session, labels=labels, labels_expire=first)


def _label(session: Session, request: Request[Any]) -> Label:
    name = request.command.label
    if name not in session.labels:
        raise NotFound(f"there is no label {quoted(name)}; {suggestion(name, session.labels)}")
    return session.labels[name]


def _shown(name: str, label: Label) -> dict[str, Any]:
    return {"label": name, "version": label.version, "created": label.created, "expires": label.expires}


def labelled(session: Session, request: Request[Any], fields: dict[str, Any]) -> Reply:
    """The reply to `keep`. Its version is the label's, so the session's step count does not belong in it."""
    return Reply(
        200, {name: value for name, value in fields.items() if name not in ("step", "applied_version")}
    )


def read(session: Session, request: Request[Any], _: dict[str, Any]) -> Reply:
    label = _label(session, request)
    fields = {**_shown(request.command.label, label), "extra": {}}
    if not label.extra_bytes:
        return Reply(200, fields)
    body = np.empty(label.extra_bytes, np.uint8)
    request.arrays.backend.download([request.arrays["labels"][request.command.label]], [body])
    given, flat = codec.decode(body)
    fields["extra"] = requests.KeepVersion.parse(given).extra
    tensors = codec.by_field(flat, "tensors").get("tensors", {})
    return Reply(200, fields, codec.pack(fields, {codec.tagged("tensors", n): t for n, t in tensors.items()}))


def listing(session: Session, request: Request[Any], fields: dict[str, Any]) -> Reply:
    """`fields` brings the `bytes` that older versions hold in the store."""
    by_version = sorted(session.labels.items(), key=lambda item: (item[1].version, item[0]))
    labels = [_shown(name, label) | {"extra_bytes": label.extra_bytes} for name, label in by_version]
    versions = [*kept.older(session), session.version] if session.tensors else []
    size = fields["bytes"] + sum(label["extra_bytes"] for label in labels)
    return Reply(200, fields | {"versions": versions, "labels": labels, "bytes": size})
