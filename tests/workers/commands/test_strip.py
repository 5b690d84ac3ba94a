"""Many small tensors as one array, with no Redis. Replay goes tensor by tensor, and must agree."""

from contextlib import contextmanager

import numpy as np
import pytest

from gradwire.errors import NotFinite
from gradwire_workers.rules.registry import RULES
from gradwire_workers.session.entry import apply_effects, require_finite
from tests.support.machine import BACKEND, Machine, values

SHAPES = [(3, 5), (), (0, 2), (37,), (2, 1, 4), (1,), (130,), (4, 4), (0,)]
ELEMENTWISE = [name for name, (kind, _) in RULES.items() if kind.elementwise]


def model(seed):
    random = np.random.default_rng(seed)
    return {f"t{i}": random.standard_normal(shape, np.float32) for i, shape in enumerate(SHAPES)}


def pending_step(machine, gradients):
    request, decision = machine.decide("step", gradients=gradients)
    return apply_effects(decision.session, decision.effects, machine.arrays, request.inputs)


@pytest.mark.parametrize("rule", ELEMENTWISE)
def test_replay_gives_the_same_arrays(rule):
    machine = Machine(model(0), optimizer={"name": rule}, ema=0.5, clip={"global_norm": 1}, max_staleness=2)
    for seed in range(1, 7):
        stale = max(0, machine.session.version - seed % 3)
        machine.write("step", {"base_version": stale}, gradients=model(seed))
    assert machine.replayed()[1] == values(machine.arrays)
    assert len(pending_step(machine, model(7))) == 1


def test_the_tensor_that_overflowed_is_found_on_the_backends_device(monkeypatch):
    """On any card but the first, CuPy works only within `device`."""
    machine = Machine(model(0), optimizer={"name": "adam"})
    machine.write("step", gradients=model(1))
    pending = pending_step(machine, model(2) | {"t3": np.full(37, 1e30, np.float32)})
    finite = BACKEND.run([update for _, update in pending])

    @contextmanager
    def device():
        with monkeypatch.context() as patch:
            patch.setattr(BACKEND, "xp", np)
            yield

    monkeypatch.setattr(BACKEND, "xp", None)
    monkeypatch.setattr(BACKEND, "device", device)
    with pytest.raises(NotFinite, match="tensor 't3'"):
        require_finite(pending, finite)
