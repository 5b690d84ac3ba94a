"""Schedules against torch, optax and Keras."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler as schedulers

from gradwire.errors import Invalid
from gradwire_workers.rules import resolve, resolve_schedule, schedule_catalog
from tests.workers.rules.libraries import jax, keras, optax

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:keras")

STEPS = 40
decays = keras.optimizers.schedules


def in_torch(make, *arguments, **options):
    def factors():
        optimizer = torch.optim.SGD([torch.zeros(1)], lr=1, momentum=0.9)
        scheduler = make(optimizer, *arguments, **options)
        for k in range(STEPS):
            if k:
                optimizer.step()
                scheduler.step()
            yield optimizer.param_groups[0]["lr"]

    return factors


def called(schedule):
    def factors():
        with jax.enable_x64(True):
            return [float(schedule(k)) for k in range(STEPS)]

    return factors


def ours(name, **settings):
    return {"name": name, **settings}


AS_OPTAX = {"late": True, "cycle_momentum": False}
CASES = [
    (ours("constant"), called(optax.constant_schedule(1))),
    (ours("constant", warmup_steps=5, warmup_start=1 / 3), in_torch(schedulers.LinearLR)),
    (ours("constant", warmup_steps=7), called(optax.warmup_constant_schedule(0, 1, 7))),
    (ours("exponential", rate=0.9), in_torch(schedulers.ExponentialLR, 0.9)),
    (ours("exponential", rate=0.5, every=7), called(decays.ExponentialDecay(1.0, 7, 0.5))),
    (
        ours("exponential", rate=0.5, every=7, delay=3, end=0.1),
        called(optax.exponential_decay(1, 7, 0.5, 3, False, 0.1)),
    ),
    (ours("exponential", rate=2, every=7, end=5), called(optax.exponential_decay(1, 7, 2, end_value=5))),
    (
        ours("exponential", rate=0.5, every=7, warmup_steps=4, warmup_start=0.2),
        called(optax.warmup_exponential_decay_schedule(0.2, 1, 4, 7, 0.5)),
    ),
    (ours("step", rate=0.5, every=7), in_torch(schedulers.StepLR, 7, 0.5)),
    (ours("step", rate=0.5, every=7), called(decays.ExponentialDecay(1.0, 7, 0.5, staircase=True))),
    (ours("piecewise", boundaries=[5, 20]), in_torch(schedulers.MultiStepLR, [5, 20])),
    (
        ours("piecewise", boundaries=[5, 20], factors=[0.5, 3]),
        called(optax.piecewise_constant_schedule(1.0, {5: 0.5, 20: 3})),
    ),
    (
        ours("piecewise", boundaries=[6, 21], factors=[0.5, 3]),
        called(decays.PiecewiseConstantDecay([5, 20], [1.0, 0.5, 1.5])),
    ),
    (ours("linear", steps=20, end=0.1, delay=5), called(optax.linear_schedule(1, 0.1, 20, 5))),
    (ours("linear", steps=20, end=0.1), in_torch(schedulers.LinearLR, 1, 0.1, 20)),
    (ours("polynomial", steps=30, power=2), in_torch(schedulers.PolynomialLR, 30, 2)),
    (ours("polynomial", steps=30, power=0.5, end=0.1), called(optax.polynomial_schedule(1, 0.1, 0.5, 30))),
    (
        ours("polynomial", steps=9, power=2, end=1e-4, cycle=True),
        called(decays.PolynomialDecay(1.0, 9, power=2.0, cycle=True)),
    ),
    (ours("inverse_time", rate=0.5, every=3), called(decays.InverseTimeDecay(1.0, 3, 0.5))),
    (ours("inverse_time", every=3, staircase=True), called(decays.InverseTimeDecay(1.0, 3, 1.0, True))),
    (ours("cosine", steps=15, end=0.1, hold=False), in_torch(schedulers.CosineAnnealingLR, 15, 0.1)),
    (ours("cosine", steps=30, end=0.1, power=2), called(optax.cosine_decay_schedule(1, 30, 0.1, 2))),
    (ours("cosine", steps=25, warmup_steps=5), called(optax.warmup_cosine_decay_schedule(0, 1, 5, 30))),
    (
        ours("cosine", steps=25, end=0.1, warmup_steps=5),
        called(decays.CosineDecay(0.0, 25, 0.1, warmup_target=1.0, warmup_steps=5)),
    ),
    (ours("restarts", steps=7, end=0.1), in_torch(schedulers.CosineAnnealingWarmRestarts, 7, eta_min=0.1)),
    (ours("restarts", steps=2, growth=3), in_torch(schedulers.CosineAnnealingWarmRestarts, 2, 3)),
    (
        ours("restarts", steps=5, growth=1.7, peak_decay=0.8, end=0.1),
        called(decays.CosineDecayRestarts(1.0, 5, 1.7, 0.8, 0.1)),
    ),
    (ours("one_cycle", steps=STEPS), in_torch(schedulers.OneCycleLR, 1, STEPS)),
    (
        ours("one_cycle", steps=STEPS, pct_start=0.21, anneal_strategy="linear", three_phase=True),
        in_torch(schedulers.OneCycleLR, 1, STEPS, pct_start=0.21, anneal_strategy="linear", three_phase=True),
    ),
    (ours("one_cycle", steps=33, **AS_OPTAX), called(optax.cosine_onecycle_schedule(33, 1))),
    (
        ours("one_cycle", steps=33, anneal_strategy="linear", three_phase=True, pct_final=0.85, **AS_OPTAX),
        called(optax.linear_onecycle_schedule(33, 1)),
    ),
]


@pytest.mark.parametrize(("settings", "expected"), CASES, ids=[settings["name"] for settings, _ in CASES])
def test_factors_are_the_librarys(settings, expected):
    schedule = resolve_schedule(resolve_schedule(settings).settings())
    actual = [schedule.factor(k, {}) for k in range(STEPS)]
    np.testing.assert_allclose(actual, list(expected()), rtol=1e-6, atol=1e-9)


def test_every_schedule_is_compared():
    compared = {settings["name"] for settings, _ in CASES} | {"plateau"}
    assert compared == {entry["name"] for entry in schedule_catalog()}


@pytest.mark.parametrize(("name", "field"), [("SGD", "momentum"), ("Adam", "betas")])
def test_one_cycle_moves_momentum_as_torch_does(name, field):
    optimizer = getattr(torch.optim, name)([torch.zeros(1)])
    scheduler = schedulers.OneCycleLR(optimizer, 1, STEPS)
    schedule, rule = resolve_schedule(ours("one_cycle", steps=STEPS)), resolve({"name": name})
    for k in range(STEPS):
        assert getattr(schedule.adjust(rule, k), field) == pytest.approx(optimizer.param_groups[0][field])
        optimizer.step()
        scheduler.step()


def test_one_cycle_leaves_a_rule_without_momentum_alone():
    rule = resolve({"name": "adagrad"})
    assert resolve_schedule(ours("one_cycle", steps=10)).adjust(rule, 3) is rule


LOSSES = [5, 4, 4.1, 3.99, 4.2, 4, 3, 3.1, 3.2, 2.95, 3, 3.3, 3, 3, 3, 3, 3, 3, 3, 1, 2, 2, 2, 2, 2, 2, 2, 2]


def plateau(**settings):
    schedule, memory = resolve_schedule(ours("plateau", rate=0.5, patience=2, **settings)), {}
    for k, loss in enumerate(LOSSES):
        memory = schedule.observe(schedule.observe(memory, {"accuracy": 1.0}), {"loss": loss})
        yield schedule.factor(k, memory)


@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.parametrize("threshold_mode", ["rel", "abs"])
def test_plateau_is_torchs(mode, threshold_mode):
    options = {"mode": mode, "threshold_mode": threshold_mode, "threshold": 0.03, "cooldown": 2}
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    scheduler = schedulers.ReduceLROnPlateau(optimizer, factor=0.5, patience=2, min_lr=0.05, **options)
    for loss, factor in zip(LOSSES, plateau(end=0.05, **options), strict=True):
        scheduler.step(loss)
        assert factor == optimizer.param_groups[0]["lr"]


def test_plateau_is_optaxs_with_one_less_patience():
    transform = optax.contrib.reduce_on_plateau(factor=0.5, patience=3)
    state, update = transform.init(jax.numpy.zeros(1)), jax.jit(transform.update)
    for loss, factor in zip(LOSSES, plateau(), strict=True):
        _, state = update(jax.numpy.zeros(1), state, value=float(loss))
        assert factor == float(state.scale)


def test_plateau_is_kerass_with_one_less_patience():
    callback = keras.callbacks.ReduceLROnPlateau("loss", factor=0.5, patience=3, mode="min")
    optimizer = keras.optimizers.SGD(1.0)
    callback.set_model(SimpleNamespace(optimizer=optimizer))
    for epoch, factor in enumerate(plateau(threshold_mode="abs")):
        callback.on_epoch_end(epoch, {"loss": LOSSES[epoch]})
        assert factor == float(optimizer.learning_rate)


def test_plateau_keeps_its_memory_finite():
    memory = resolve_schedule(ours("plateau")).observe({}, {"loss": None})
    assert memory and all(map(math.isfinite, memory.values()))


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        (ours("cosin", steps=3), "did you mean 'cosine'"),
        (ours("cosine"), "schedule.steps"),
        (ours("cosine", steps=0), "schedule.steps"),
        (ours("exponential", rate=0), "schedule.rate"),
        (ours("piecewise", boundaries=[5, 5]), "must increase"),
        (ours("piecewise", boundaries=[1, 2, 3], factors=[1, 2]), "one for each boundary"),
        (ours("constant", warmup=3), "warmup_st"),
    ],
)
def test_bad_settings_name_their_cause(settings, says):
    with pytest.raises(Invalid, match=says):
        resolve_schedule(settings)


def test_a_factor_that_overflows_is_refused():
    with pytest.raises(Invalid, match="overflows"):
        resolve_schedule(ours("exponential", rate=10)).factor(400, {})
