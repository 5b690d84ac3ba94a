"""The checker finds each kind of violation in a history that is made to hold it."""

import numpy as np
import pytest

from tests.faults.checker import OK, REFUSED, UNKNOWN, Call, View, check


def view(*ledger, ballast=None, version=None):
    version = sum(ledger) if version is None else version
    ballast = np.array(ballast or [version, version], float)
    return View.of(version, {"ledger": np.array(ledger, float), "ballast": ballast})


def write(number, start, end, outcome=OK, seen=None):
    return Call("s", number, start, end, outcome, seen)


def read(start, end, seen):
    return Call("s", None, start, end, OK, seen)


FIRST = write(0, 0, 1, OK, view(1, 0))
HISTORIES = [
    (set(), [FIRST, write(1, 2, 5, UNKNOWN), read(3, 4, view(1, 0))], view(1, 1)),
    (set(), [FIRST, write(1, 2, 3, UNKNOWN)], view(1, 0)),
    ({"lost"}, [FIRST, write(1, 2, 3)], view(1, 0)),
    ({"doubled"}, [FIRST], view(2, 0)),
    ({"refused but applied"}, [FIRST, write(1, 2, 3, REFUSED)], view(1, 1)),
    ({"torn"}, [FIRST, write(1, 2, 3)], view(1, 1, ballast=[2, 1])),
    ({"torn", "not finite"}, [FIRST, write(1, 2, 3)], view(1, 1, ballast=[2, np.inf])),
    ({"stale"}, [FIRST, read(2, 3, view(0, 0))], view(1, 0)),
    (
        {"two values"},
        [write(0, 0, 9), write(1, 1, 8), read(2, 3, view(0, 1)), read(4, 5, view(1, 0))],
        view(1, 1),
    ),
    ({"uncommitted"}, [FIRST, write(1, 2, 5, UNKNOWN), read(3, 4, view(1, 1))], view(1, 0)),
    ({"invented"}, [FIRST, read(2, 3, view(1, 1)), write(1, 4, 5)], view(1, 1)),
]


@pytest.mark.parametrize(("kinds", "calls", "final"), HISTORIES)
def test_finds_exactly_what_is_wrong(kinds, calls, final):
    assert {kind for kind, _, _ in check(calls, {"s": final})} == kinds
