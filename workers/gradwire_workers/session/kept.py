"""Which versions a session keeps. One that has stopped being kept is never kept again.

The store relies on that: it frees an old version on the word of any committed state of the session.
"""

import math

from msgspec.structs import replace

from gradwire.errors import NoRoom
from gradwire_workers.session.settings import MOST_KEPT, Keep
from gradwire_workers.session.state import Keeping, Round, Session

_NOTHING = Keep.model_construct(last=0, every=None)


def _setting(session: Session) -> Keep:
    return session.policy.settings.keep or _NOTHING


def recent(session: Session) -> range:
    """The versions that `keep.last` keeps."""
    return range(max(session.keeping.last_from, session.version - _setting(session).last), session.version)


def _milestones(session: Session) -> list[range]:
    """The versions that `keep.every` keeps."""
    every = _setting(session).every
    if every is None:
        return []
    since = range(session.keeping.every_from, session.version)
    return [*(range(*earlier) for earlier in session.keeping.earlier), _multiples(since, every)]


def _multiples(versions: range, every: int) -> range:
    """Of versions that are all multiples of their own step."""
    step = math.lcm(versions.step, every)
    return range(-(-versions.start // step) * step, versions.stop, step)


def older(session: Session) -> list[int]:
    """The kept versions before the current one, in order."""
    labelled = {label.version for label in session.labels.values()} - {session.version}
    return sorted(labelled.union(recent(session), *_milestones(session)))


def follow(before: Session, after: Session) -> Session:
    """`after`, with its `keeping` right for the write that made it. It raises if too much would be kept."""
    if not before.tensors:
        return from_now_on(after)
    if after.settings != before.settings and _setting(after) != _setting(before):
        return replace(after, keeping=_under_new_setting(before, _setting(after)))
    if after.version != before.version and sum(map(len, _milestones(after))) > MOST_KEPT:
        raise NoRoom(f"keep.every keeps at most {MOST_KEPT} versions; PATCH it to a larger multiple, or null")
    return after


def from_now_on(session: Session) -> Session:
    """The session with a `keep` setting that reaches no older version."""
    return replace(session, keeping=Keeping(session.version, session.version))


def _under_new_setting(before: Session, keep: Keep) -> Keeping:
    known = set(older(before))
    last_from = before.version
    while last_from - 1 in known:
        last_from -= 1
    ranges = [recent(before), *_milestones(before)]
    still = [_multiples(versions, keep.every) for versions in ranges] if keep.every else []
    earlier = [
        (versions.start, versions.stop, versions.step) for versions in dict.fromkeys(still) if versions
    ]
    return Keeping(last_from, before.version, earlier)


def alone(session: Session) -> Session:
    """A version as it is kept: without labels, and without anything that a client contributed."""
    return replace(
        session,
        round=Round(session.round.number),
        participants={},
        round_names=[],
        replies={},
        labels={},
        labels_expire=0.0,
        rewinds={},
    )
