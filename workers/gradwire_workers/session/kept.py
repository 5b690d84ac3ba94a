"""Which versions a session keeps. One that has stopped being kept is never kept again.

So the store may free an old version as soon as any committed state of the session does not keep it.
"""

from msgspec.structs import replace

from gradwire.errors import NoRoom
from gradwire_workers.session.settings import MOST_KEPT, Keep
from gradwire_workers.session.state import Keeping, Session

_NOTHING = Keep.model_construct(last=0, every=None)


def _setting(session: Session) -> Keep:
    return session.policy.settings.keep or _NOTHING


def _is_wanted(keep: Keep, version: int, current: int) -> bool:
    return version >= current - keep.last or (keep.every is not None and version % keep.every == 0)


def is_recent(session: Session, version: int) -> bool:
    return version >= session.version - _setting(session).last


def _multiples(session: Session) -> range:
    every = _setting(session).every
    return range(-(-session.keeping.since // every) * every, session.version, every) if every else range(0)


def older(session: Session) -> list[int]:
    """The kept versions before the current one, in order."""
    keep = _setting(session)
    labelled = {label.version for label in session.labels.values()} - {session.version}
    inherited = [
        version for version in session.keeping.inherited if _is_wanted(keep, version, session.version)
    ]
    recent = range(max(session.keeping.since, session.version - keep.last), session.version)
    return sorted(labelled.union(inherited, recent, _multiples(session)))


def follow(before: Session, after: Session) -> Session:
    """`after`, with its `keeping` right for the write that made it. It raises if too much would be kept."""
    if not before.tensors:
        return from_now_on(after)
    keep = _setting(after)
    if after.settings != before.settings and keep != _setting(before):
        inherited = [version for version in older(before) if _is_wanted(keep, version, before.version)]
        return replace(after, keeping=Keeping(before.version, inherited))
    if keep.every and after.version != before.version and before.version % keep.every == 0:
        milestones = len(_multiples(after)) + sum(v % keep.every == 0 for v in after.keeping.inherited)
        if milestones > MOST_KEPT:
            raise NoRoom(
                f"keep.every keeps at most {MOST_KEPT} versions; PATCH it to a larger number, or null"
            )
    return after


def from_now_on(session: Session) -> Session:
    """The session with a `keep` setting that reaches no older version."""
    return replace(session, keeping=Keeping(session.version))


def alone(session: Session) -> Session:
    """A version as it is kept: without labels, and without anything that a client contributed."""
    return replace(
        session.with_empty_round(session.round.number),
        draw=None,
        applied_tags={},
        replies={},
        labels={},
        labels_expire=0.0,
        keeping=Keeping(),
        rewinds={},
    )
