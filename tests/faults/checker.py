"""Holds a recorded history against the five promises. It knows nothing of how the service works.

Write number i adds 1 to element i of a session's `ledger`, and to every element of its `ballast`. So any
answer tells which writes it holds and how often, and whether all of it is from one version.
"""

import bisect
import itertools
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

OK = "ok"
REFUSED = "refused"
UNKNOWN = "unknown"


@dataclass(frozen=True, slots=True)
class View:
    """One answer's parameters. `applied` and `doubled` have bit i set for write i."""

    version: int
    applied: int
    doubled: int = 0
    whole: bool = True
    finite: bool = True

    @classmethod
    def of(cls, version, parameters):
        ledger = parameters["ledger"]
        ballast = parameters["ballast"]
        whole = ledger.sum() == version and (ballast == version).all() and (ledger == ledger.round()).all()
        finite = all(np.isfinite(tensor).all() for tensor in parameters.values())
        return cls(version, _bits(ledger >= 1), _bits(ledger > 1), bool(whole), finite)


@dataclass(slots=True)
class Call:
    """A read, or write number `write` with all its retries. `start` and `end` only give an order."""

    session: str
    write: int | None
    start: int
    end: int
    outcome: str
    view: View | None = None


def check(calls, finals):
    """The violations, each as (kind, session, detail). `finals` has each session's last read."""
    by_session = defaultdict(list)
    for call in calls:
        by_session[call.session].append(call)
    return [
        (kind, session, detail)
        for session, its_calls in by_session.items()
        for kind, detail in _violations(its_calls, finals[session])
    ]


def _violations(calls, final):
    writes = {call.write: call for call in calls if call.write is not None}
    answered = [call for call in calls if call.view]
    refused = sum(1 << i for i, call in writes.items() if call.outcome == REFUSED)

    for i, call in writes.items():
        if call.outcome == OK and not (final.applied & (call.view or final).applied) >> i & 1:
            yield "lost", f"write {i}"

    views = sorted({final, *(call.view for call in answered)}, key=lambda view: view.version)
    for view in views:
        if view.doubled:
            yield "doubled", f"writes {_members(view.doubled)} in version {view.version}"
        if view.applied & refused:
            yield "refused but applied", f"writes {_members(view.applied & refused)}"
        if not view.whole:
            yield "torn", f"version {view.version}"
        if not view.finite:
            yield "not finite", f"version {view.version}"
    for earlier, later in itertools.pairwise(views):
        if earlier.version == later.version:
            yield "two values", f"version {later.version}"
        elif earlier.applied & ~later.applied:
            yield (
                "uncommitted",
                f"version {earlier.version} held {_members(earlier.applied & ~later.applied)}",
            )
    if views[-1].version > final.version:
        yield "uncommitted", f"version {views[-1].version} is past the last"

    answered.sort(key=lambda call: call.end)
    ends = [call.end for call in answered]
    newest = [0, *itertools.accumulate((call.view.version for call in answered), max)]
    begun = sorted(writes.values(), key=lambda call: call.start)
    starts = [call.start for call in begun]
    possible = [0, *itertools.accumulate(1 << call.write for call in begun)]
    for call in answered:
        if call.view.version < (known := newest[bisect.bisect(ends, call.start)]):
            yield "stale", f"version {call.view.version} after {known} was known"
        if invented := call.view.applied & ~possible[bisect.bisect(starts, call.end)]:
            yield "invented", f"writes {_members(invented)} before they were sent"
    if invented := final.applied & ~possible[-1]:
        yield "invented", f"writes {_members(invented)}, which were never sent"


def _bits(flags):
    return int.from_bytes(np.packbits(flags, bitorder="little").tobytes(), "little")


def _members(bits):
    return [i for i in range(bits.bit_length()) if bits >> i & 1]
