"""Every row of the table against its source, in float64, with tiny gradients and a changing rate."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from gradwire_workers.backends import select
from gradwire_workers.contract import VERBS
from gradwire_workers.rules import catalog, resolve
from tests.workers.rules.formulas import by_formula
from tests.workers.rules.libraries import (
    AUTHORS,
    configuration,
    has_one_rate,
    in_keras,
    in_optax,
    in_torch,
    torch_optimizer_for,
    torch_step,
)
from tests.workers.rules.table import CAUTIOUS_TABLE, TABLE
from tests.workers.rules.trainer import Tensor

pytestmark = pytest.mark.filterwarnings(
    "ignore:Gradients do not exist", "ignore::DeprecationWarning:keras", "ignore:::adopt.adopt"
)

BACKEND = select("numpy")
FACTORS = [0.5, 1, 1, 0.25, 2, 0.1, 1, 0.7, 0.7, 1.5, 0.3, 1]


def problem(row):
    random = np.random.default_rng(0)
    parameters = [random.normal(size=shape) for shape in row.shapes]
    scales = [10 ** random.uniform(-9, 0.5, shape) for shape in row.shapes]
    scales[1] *= 1e-6
    if row.name == "soap":  # The eigenvectors of so uneven a gradient would be lost in rounding.
        scales = [np.ones(shape) for shape in row.shapes]
    gradients = [
        [np.asarray(scale * random.normal(0.5, 1, scale.shape)) for scale in scales] for _ in FACTORS
    ]
    in_package = row.preset == "authors" and row.name in ("adopt", "prodigy")
    if in_package or row.preset in ("torch", "torch_optimizer", "keras"):
        gradients[3][0] = gradients[4][0] = None  # torch's count for this tensor stops; Keras's goes on
    return parameters, gradients


def factors(row):
    return [1] * len(FACTORS) if has_one_rate(row) else FACTORS


def ours(row, parameters, gradients):
    rule = resolve(row.settings)
    tensors = [Tensor(BACKEND, rule, values) for values in parameters]
    for step, (given, factor) in enumerate(zip(gradients, factors(row), strict=True), 1):
        pairs = [pair for pair in zip(tensors, given, strict=True) if pair[1] is not None]
        assert all(BACKEND.run([tensor.update(g, lr=rule.lr * factor, step=step) for tensor, g in pairs]))
        yield tensors


def trained_by_torch(row, parameters, gradients):
    theirs = [torch.tensor(values, requires_grad=True) for values in parameters]
    optimizer = torch_optimizer_for(row, theirs)
    for given, factor in zip(gradients, FACTORS, strict=True):
        optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * factor
        torch_step(row, optimizer, given)
    return theirs, optimizer


def in_source(row, parameters, gradients):
    source = {
        "torch": in_torch,
        "torch_optimizer": in_torch,
        "optax": partial(in_optax, lr=resolve(row.settings).lr),
        "keras": in_keras,
        "authors": in_torch if row.name in AUTHORS else by_formula,
    }.get(row.preset, by_formula)
    return [parameters, *source(row, parameters, gradients, factors(row))]


@pytest.mark.parametrize("row", TABLE, ids=str)
def test_each_element_follows_the_source(row):
    parameters, gradients = problem(row)
    expected = in_source(row, parameters, gradients)
    actual = [[tensor.values for tensor in tensors] for tensors in ours(row, parameters, gradients)]
    for i in range(len(parameters)):
        path = np.array([step[i] for step in expected])
        moved = abs(np.diff(path, axis=0)).sum(axis=0)
        error = abs(np.array([step[i] for step in actual]) - path[1:]).max(axis=0)
        assert moved.any()
        np.testing.assert_array_less(error, 1e-5 * moved + 1e-14)  # 1e-14: rounding of parameters near 1


@pytest.mark.parametrize("row", CAUTIOUS_TABLE, ids=str)
def test_a_cautious_step_is_the_sources_step_masked_and_rescaled(row):
    parameters, gradients = problem(row)
    rule = resolve(row.settings)
    # Without decay the source's steps do not depend on its parameters, so they can be masked afterwards.
    options = {name: value for name, value in row.options.items() if name != "cautious"}
    plain = replace(row, options=options | {"weight_decay": 0})
    path = in_source(plain, [np.zeros(shape) for shape in row.shapes], gradients)
    expected = list(parameters)
    shares = []
    for t, tensors in enumerate(ours(row, parameters, gradients)):
        for i, g in enumerate(gradients[t]):
            if g is not None:
                step = path[t][i] - path[t + 1][i]
                mask = step * (-g if rule.maximize else g) > 0
                shares.append(mask.mean())
                shrunk = expected[i] * (1 - rule.lr * FACTORS[t] * rule.weight_decay)
                expected[i] = shrunk - step * mask / max(mask.mean(), 1e-3)
            np.testing.assert_allclose(tensors[i].values, expected[i], rtol=0, atol=1e-9)
    assert any(0 < share < 1 for share in shares)


@pytest.mark.parametrize("row", [r for r in TABLE if r.preset == "authors" and "free" in r.name], ids=str)
def test_schedule_free_rules_evaluate_their_authors_weights(row):
    parameters, gradients = problem(row)
    theirs, optimizer = trained_by_torch(row, parameters, gradients)
    optimizer.eval()
    *_, tensors = ours(row, parameters, gradients)
    for tensor, their in zip(tensors, theirs, strict=True):
        state = [tensor.slots[name] for name in tensor.rule.state()]
        evaluated = tensor.rule.evaluation(dict(tensor.progress.memory), tensor.parameter, *state)
        np.testing.assert_allclose(evaluated, their.detach(), rtol=1e-12)


@pytest.mark.parametrize("row", [row for row in TABLE if row.preset == "torch"], ids=str)
def test_state_has_torchs_names_shapes_and_values(row):
    parameters, gradients = problem(row)
    theirs, optimizer = trained_by_torch(row, parameters, gradients)
    *_, tensors = ours(row, parameters, gradients)
    for index, (tensor, their) in enumerate(zip(tensors, theirs, strict=True)):
        expected = {name: value for name, value in optimizer.state[their].items() if name != "step"}
        assert tensor.progress.steps == sum(given[index] is not None for given in gradients)
        actual = tensor.state | {
            name: value for name, value in tensor.progress.memory if name != "buffer_begun"
        }
        assert actual.keys() == expected.keys()
        for name, value in expected.items():
            assert np.shape(actual[name]) == value.shape
            np.testing.assert_allclose(actual[name], value, rtol=1e-5)


def test_the_table_has_every_rule_and_preset_at_its_defaults():
    offered = {(entry["name"], preset) for entry in catalog() for preset in entry["presets"]}
    assert {(row.name, row.preset) for row in TABLE if not row.options} == offered


def test_every_optimizer_of_torch_that_needs_no_closure_is_offered_with_all_its_options():
    entries = {entry["name"]: entry for entry in catalog()}
    for name in {name for name in torch.optim.__all__ if name[0].isupper()} - {"LBFGS", "Optimizer"}:
        defaults = getattr(torch.optim, name)([torch.zeros(2, 2)]).defaults
        numeric = {
            k: v for k, v in defaults.items() if k not in ("foreach", "fused", "capturable", "differentiable")
        }
        assert numeric.keys() <= entries[name.lower()]["schema"]["properties"].keys()
        assert resolve({"name": name, **numeric}).preset == "torch"


def test_muon_is_within_bfloat16_accuracy_of_torch():
    random = np.random.default_rng(1)
    theirs = torch.zeros(24, 16)
    optimizer = torch.optim.Muon([theirs])
    tensor = Tensor(BACKEND, resolve({"name": "muon"}), theirs.numpy())
    for _ in range(5):
        theirs.grad = torch.tensor(random.standard_normal((24, 16), np.float32))
        optimizer.step()
        assert tensor.step(theirs.grad.numpy())
    assert np.linalg.norm(tensor.values - theirs.numpy()) < 0.03 * np.linalg.norm(theirs.numpy())


def test_momentum_that_starts_late_is_undamped_at_first_as_in_torch():
    theirs = torch.ones(1, dtype=torch.float64)
    optimizer = torch.optim.SGD([theirs], lr=0.1, dampening=0.5)
    tensor = Tensor(BACKEND, resolve({"name": "sgd", "lr": 0.1, "dampening": 0.5}), [1.0])
    for momentum in (0, 0, 0.9, 0.9, 0, 0.5):
        optimizer.param_groups[0]["momentum"], theirs.grad = momentum, torch.ones_like(theirs)
        optimizer.step()
        tensor.rule = tensor.rule.changed({"momentum": momentum})
        assert tensor.step([1])
        assert tensor.values == pytest.approx(theirs.numpy())


@pytest.mark.parametrize(
    "row", [row for row in TABLE if row.preset in ("keras", "optax") and row.theirs is None], ids=str
)
def test_a_librarys_own_configuration_gives_the_same_rule(row):
    ours = resolve(row.settings).settings()
    given = VERBS["create"].fields.parse({"optimizer": {**configuration(row), "preset": row.preset}})
    theirs = resolve(given.optimizer).settings()
    assert theirs.pop("lr") == pytest.approx(ours.pop("lr"))  # Keras keeps it in float32.
    assert theirs == ours
