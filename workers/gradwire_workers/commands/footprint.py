"""How much of a worker's memory a session needs."""

import math

from gradwire_workers.commands.federated.modes import mode_of
from gradwire_workers.session.state import TENSOR_OVERHEAD_BYTES, Session


def footprint(session: Session) -> int:
    """The bytes of a session once all its state exists, and its round is full."""
    policy = session.policy
    total = mode_of(session).memory_bytes(session) if policy.settings.federation else 0
    total += extra_bytes(session)
    for name, info in session.tensors.items():
        rule = policy.rules[info.group]
        tensor_bytes = math.prod(info.shape) * info.master.itemsize + TENSOR_OVERHEAD_BYTES
        total += tensor_bytes
        if info.optimized or name in session.progress:
            state_elements = sum(math.prod(slot.shape) for slot in rule.slots(info.shape).values())
            total += state_elements * info.master.itemsize
            if policy.settings.ema:
                total += tensor_bytes
            if rule.delay_tolerant:  # It keeps a past sum of gradients for each version of staleness.
                total += tensor_bytes * policy.settings.max_staleness
    return total


def extra_bytes(session: Session) -> int:
    return sum(label.extra_bytes for label in session.labels.values())
