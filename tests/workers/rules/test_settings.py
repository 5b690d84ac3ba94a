"""Resolving, changing and planning."""

import contextlib
import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gradwire.errors import Invalid
from gradwire_workers.backends import select
from gradwire_workers.rules import Progress, catalog, from_key, resolve
from tests.workers.rules.table import TABLE
from tests.workers.rules.trainer import Tensor

BACKEND = select("numpy")


def test_names_ignore_case_and_boxing():
    plain = resolve({"name": "adamw", "preset": "keras", "lr": 1.0})
    assert resolve({"lr": [1], "name": ["AdamW"], "preset": "Keras"}).key == plain.key


def test_the_key_and_the_settings_give_the_rule_back():
    for row in TABLE:
        rule = resolve(row.settings)
        assert from_key(rule.key) == rule == resolve(json.loads(json.dumps(rule.settings())))


@pytest.mark.parametrize(
    ("given", "says"),
    [
        ("adam", "must be an object"),
        ({}, "optimizer.name: must be one of"),
        ({"name": "adamm"}, "did you mean 'adam'"),
        ({"name": "lion", "preset": "torch"}, "lion has no preset 'torch'; known: 'optax', 'keras'"),
        ({"name": "adam", "preset": 3}, "optimizer.preset"),
        ({"name": "adam", "lrr": 1}, "did you mean 'lr'"),
        ({"name": "adam", "fused": True}, "unknown field 'fused'"),
        ({"name": "adam", "lr": -1}, "optimizer.lr"),
        ({"name": "adam", "lr": math.nan}, "optimizer.lr"),
        ({"name": "adam", "betas": [0.9, 1]}, "optimizer.betas.1"),
        ({"name": "adam", "betas": 0.9}, "optimizer.betas"),
        ({"name": "sgd", "nesterov": True}, "needs a momentum"),
        ({"name": "sgd", "nesterov": True, "momentum": 0.9, "dampening": 0.1}, "dampening of 0"),
        ({"name": "rmsprop", "alpha": 1, "bias_correction": True}, "alpha below 1"),
        ({"name": "rprop", "step_sizes": [2, 1]}, "smallest size"),
        ({"name": "aggmo", "betas": []}, "optimizer.betas"),
    ],
)
def test_bad_settings_name_their_cause(given, says):
    with pytest.raises(Invalid, match=says):
        resolve(given)


def test_overrides_are_validated_and_keep_the_rest():
    rule = resolve({"name": "adam", "preset": "keras", "weight_decay": 0.1})
    assert rule.changed({"lr": 0, "name": "Adam"}).settings() == rule.settings() | {"lr": 0}
    assert rule.changed({"lr": 0}).key != rule.key
    for overrides, says in [({"eps": -1}, "eps"), ({"name": "sgd"}, "name"), ({"preset": "torch"}, "preset")]:
        with pytest.raises(Invalid, match=f"here.{says}"):
            rule.changed(overrides, "here")


def test_a_change_cannot_reshape_state():
    with pytest.raises(Invalid, match="factored: cannot change"):
        resolve({"name": "adafactor"}).changed({"factored": False})


def test_muon_refuses_what_is_not_a_matrix():
    with pytest.raises(Invalid, match=r"only matrices, not shape \[3\]"):
        resolve({"name": "muon"}).slots((3,))


def test_only_torch_pads_the_norm_that_it_clips_by():
    assert [resolve({"name": "sgd", "preset": p}).clip_eps for p in ("torch", "optax", "keras")] == [
        1e-6,
        0,
        0,
    ]


def test_the_catalog_is_json_and_its_schemas_hold_each_names_defaults():
    entries = {entry["name"]: entry for entry in json.loads(json.dumps(catalog(), allow_nan=False))}
    assert entries["adamw"]["schema"]["properties"]["weight_decay"]["default"] == 0.01
    assert entries["adam"]["schema"]["properties"]["weight_decay"]["default"] == 0
    assert all(entry["schema"]["required"] == ["name"] for entry in entries.values())


EXTREMES = st.sampled_from([0.0, 5e-324, 1e-300, 0.5, 1 - 2**-53, 1.0, 4.0, 1e300, -1e300, -0.5])


@settings(max_examples=400, derandomize=True, database=None, deadline=None)
@given(st.sampled_from(TABLE), st.sampled_from([1, 7, 2**40]), EXTREMES.map(abs), st.data())
def test_extreme_settings_are_refused_or_give_a_verdict(row, step, lr, data):
    rule = resolve(row.settings)
    for field, value in rule.settings().items():
        if isinstance(value, float | list) and data.draw(st.booleans()):
            value = [data.draw(EXTREMES) for _ in value] if isinstance(value, list) else data.draw(EXTREMES)
            with contextlib.suppress(Invalid):
                rule = rule.changed({field: value})
    tensor = Tensor(BACKEND, rule, [[1.0, 0.0], [-2.0, 3.0]])
    tensor.progress = Progress(step - 1)
    with contextlib.suppress(Invalid):
        if tensor.step([[0, 1e-200], [1, -1]], lr=lr):
            assert all(map(math.isfinite, tensor.values.flat))


@pytest.mark.parametrize("name", sorted({row.name for row in TABLE} - {"rprop"}))
def test_a_rate_of_zero_moves_nothing(name):
    tensor = Tensor(BACKEND, resolve({"name": name, "lr": 0}), [[1.0, -2.0]])
    for _ in range(2):  # The first update of ADOPT or SOAP moves nothing at any rate.
        assert tensor.step([[0.5, 0]])
    assert tensor.values.tolist() == [[1, -2]]
