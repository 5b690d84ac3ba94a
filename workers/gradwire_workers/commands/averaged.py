"""The weights to evaluate: the running average, or those of a rule that averages by itself."""

from collections.abc import Iterable

import numpy as np

from gradwire.errors import Conflict
from gradwire_workers.backends import Array
from gradwire_workers.runtime.plugins import blamed
from gradwire_workers.session.arrays import Arrays, state_name
from gradwire_workers.session.effects.average import average_name
from gradwire_workers.session.state import Session


def weights(session: Session, arrays: Arrays, names: Iterable[str]) -> dict[str, Array]:
    """Those of `names` that have an average. One that no step has moved, such as a buffer, has none."""
    policy = session.policy
    state = arrays["state"]
    if policy.settings.ema:
        return {name: state[average_name(name)] for name in names if average_name(name) in state}
    if not any(rule.averages for rule in policy.rules):
        raise Conflict(
            'the session keeps no average; give it the setting {"ema": {"decay": 0.999}}, '
            "or use a schedule-free rule"
        )
    found = {}
    for name in names:
        info = session.tensors[name]
        rule = policy.rules[info.group]
        if not rule.averages or name not in session.progress:
            continue
        keys = [state_name(slot, name) for slot in rule.slots(info.shape)]
        if all(key in state for key in keys):
            memory = dict(session.progress[name].memory)
            with blamed(rule), np.errstate(all="ignore"):  # The reply is checked for overflow.
                evaluated = rule.evaluation(memory, arrays["parameters"][name], *(state[key] for key in keys))
            found[name] = arrays.backend.xp.asarray(evaluated)
    return found


def is_switched(before: Session, after: Session) -> bool:
    """Whether `ema` goes on or off. An average from before that would be out of date."""
    return (before.policy.settings.ema is None) != (after.policy.settings.ema is None)
