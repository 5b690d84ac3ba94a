"""The authors' check passes sound rules, and names each mistake that would break a promise."""

import itertools

import numpy as np
import pytest

from gradwire_workers.plugins import Cautious, CheckFailed, Name, Rule, check_rule
from gradwire_workers.rules.registry import RULES


@pytest.mark.parametrize("name", ["lion", "lamb", "muon", "prodigy", "schedule_free_adamw", "ftrl"])
def test_our_own_rules_pass(name):
    check_rule(RULES[name][0], devices=[])


class Plain(Rule):
    names = (Name("plain", "A rule to spoil"),)

    gain: float = 0.5

    def scalars(self, t, lr, memory):
        return {"lr": lr * self.gain}

    def update(self, h, p, g):
        return (p - h.lr * g,)


def spoiled(*bases, **methods):
    return type("Spoiled", (Plain, *bases), {"__module__": __name__, **methods})


def moving_by(step, *bases):
    return spoiled(*bases, update=lambda self, h, p, g: (p - h.lr * step(self, p, g),))


_calls = itertools.count()
MISTAKES = {
    "do not lower a quadratic loss": moving_by(lambda self, p, g: -g),
    "cannot use numpy.tanh": moving_by(lambda self, p, g: np.tanh(g)),
    "cannot branch on a value": moving_by(lambda self, p, g: g if g > 0 else 2 * g),
    "reads the number `self.gain`": moving_by(lambda self, p, g: self.gain * g),
    "gradient of zeros": moving_by(lambda self, p, g: g / abs(g)),
    r"bits of \*\* depend": moving_by(lambda self, p, g: g**3),
    "cannot be `Cautious`": moving_by(lambda self, p, g: g * (1 + abs(p)), Cautious),
    "one value for each array": spoiled(
        state=lambda self: {"m": 0.0}, update=lambda self, h, p, g, m: (p - g,)
    ),
    "restarted run": spoiled(scalars=lambda self, t, lr, memory: {"lr": lr * (1 + next(_calls) / 1e3)}),
    "same names at every step": spoiled(
        scalars=lambda self, t, lr, memory: {"lr": lr} | ({"late": 1.0} if t > 2 else {})
    ),
    "cannot name state": spoiled(state=lambda self: {"a/b": 0.0}),
}


def test_the_unspoiled_rule_passes_on_every_backend():
    check_rule(Plain, {"weight_decay": 0.1})


@pytest.mark.parametrize("says", MISTAKES)
def test_a_mistake_is_named(says):
    with pytest.raises(CheckFailed, match=says):
        check_rule(MISTAKES[says], devices=[])
