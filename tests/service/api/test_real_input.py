"""Settings, metrics and buffers as people really have them."""

import math
import os

import numpy as np
import pytest
from omegaconf import OmegaConf

import gradwire

INF = math.inf
W = {"w": [0.0]}


@pytest.mark.parametrize(
    "federation",
    [
        {"quorum": 3},
        {"quorum": 3, "aggregator": "median"},
        {"quorum": 3, "aggregator": "trimmed_mean"},
        {"mode": "buffered", "quorum": 3},
        {"mode": "async", "alpha": 1},
        {"mode": "async"},
        {"mode": "elastic"},
    ],
    ids=str,
)
def test_infinite_buffers_last_through_every_mode(client, name, federation):
    first = W | {"mask": np.array([0, -INF], "f4"), "least": np.array([INF], "f2")}
    session = client.create(name, parameters=first, buffers=["mask", "least"], federation=federation)
    for who in range(3):
        sent = first | {"least": np.array([2], "f2")}
        reply = session.submit(parameters=sent, client=who, base_version=session.status()["version"])
        assert reply.get("mask", first["mask"]).tolist() == [0, -INF]
    fork = session.fork(f"{name}-fork")
    assert (fork.parameters(dtype="float16")["mask"].tolist(), fork.parameters()["least"]) == ([0, -INF], [2])


def test_an_infinity_that_a_site_makes_is_divergence_and_nan_is_always_refused(client, name):
    session = client.create(
        name, parameters=W | {"mask": [1, -INF]}, buffers=["mask"], federation={"quorum": 2}
    )
    for mask in ([INF, -INF], [1, INF], [1, 1e200], [1, math.nan]):
        with pytest.raises(gradwire.NotFinite):
            session.submit(parameters=W | {"mask": mask}, client="a", base_version=0)
    for tensors in ({"w": [INF]}, {"mask": [-INF, math.nan]}):
        with pytest.raises(gradwire.NotFinite):
            session.set_parameters(tensors)


@pytest.mark.parametrize(
    "mask",
    [
        '[[1.5, "-Infinity"], ["Infinity", 0]]',
        "[[1.5, -Infinity], [Infinity, 0]]",
        '{"shape": [2, 2], "data": [1.5, "-Infinity", "Infinity", 0], "dtype": "float16"}',
    ],
)
def test_json_spells_infinity_as_text(http, name, mask):
    path = f"/v1/sessions/{name}"
    tensors = f'{{"m": {mask}, "Infinity": "Infinity", "w": 1}}'
    body = f'{{"optimizer": "sgd", "buffers": ["m", "Infinity"], "parameters": {tensors}}}'
    assert http.put(path, content=body).status_code == 201
    read = http.get(f"{path}/parameters")
    assert read.json()["parameters"] == {
        "m": [[1.5, "-Infinity"], ["Infinity", 0]],
        "Infinity": "Infinity",
        "w": 1,
    }
    assert http.put(f"{path}/parameters", content=read.content).status_code == 200
    assert http.post(f"{path}/step", json={"gradients": {"w": "Infinity"}}).json()["code"] == "not_finite"


def test_a_hydra_configuration_goes_in_as_it_is(client, name):
    config = OmegaConf.create(
        """
        rate: "1e-1"
        session:
          optimizer: {name: sgd, learning_rate: "${rate}"}
          groups: [{match: [b], optimizer: {learning_rate: "2e-1"}}]
          schedule: {name: cosine, steps: "1e4"}
        """
    )
    session = client.create(name, parameters={"a": [0.0], "b": [0.0]}, **config.session)
    stepped = session.step({"a": [1.0], "b": [1.0]})
    assert (stepped["a"], stepped["b"], session.status()["settings"]["schedule"]["steps"]) == (
        -0.1,
        -0.2,
        10_000,
    )


def test_a_librarys_names_work_in_groups_changes_and_steps(client, name):
    rule = {"name": "adam", "preset": "optax", "b1": 0.5}
    groups = [{"match": ["b"], "optimizer": {"b2": 0.7}}]
    session = client.create(name, optimizer=rule, groups=groups, parameters={"a": [0.0], "b": [0.0]})
    settings = session.configure(optimizer={"b2": 0.9, "learning_rate": 2})["settings"]
    assert [each["optimizer"]["betas"] for each in (settings, settings["groups"][0])] == [
        [0.5, 0.9],
        [0.5, 0.7],
    ]
    assert session.step({"a": [1.0]}, optimizer={"learning_rate": 3, "b1": 0})["a"] == pytest.approx(-3)


@pytest.mark.parametrize(
    ("optimizer", "says"),
    [
        ({"name": "adam", "beta_1": 0.5}, '"preset": "keras"'),
        ({"name": "adam", "b1": 0.5}, '"preset": "optax"'),
        ({"name": "adam", "preset": "keras", "beta_1": 0.5, "betas": [0.5, 0.9]}, "two names"),
        ({"name": "adam", "preset": "keras", "epsilon": 1, "eps": 1}, "two names"),
        ({"name": "adam", "preset": "keras", "epsilom": 1}, "unknown field 'epsilom'"),
        ({"name": "sgd", "preset": "keras", "beta_1": 0.5}, "unknown field 'beta_1'"),
        ({"name": "adam", "preset": "keras", "use_ema": True}, "use_ema"),
        ({"name": "adam", "lr": "fast"}, "lr"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_named(client, name, optimizer, says):
    with pytest.raises(gradwire.Invalid, match=says):
        client.create(name, optimizer=optimizer)


def test_metrics_are_flattened_and_what_is_left_out_is_named(client, name):
    session = client.create(name, optimizer="sgd", parameters=W)
    metrics = {
        "val": {"loss": 0.5, 1: {"f1": math.nan}},
        "site": "north",
        "best": None,
        "all": [1, 2],
        "ok": True,
        "at": os,
    }
    reply = session.step(W, metrics=metrics)
    assert reply.info["ignored_metrics"] == ["site", "best", "all", "ok", "at"]
    assert session.history()[-1]["metrics"] == {"val/loss": 0.5, "val/1/f1": None}
    with pytest.raises(gradwire.Invalid, match="twice"):
        session.report({"a/b": 1, "a": {"b": 2}})


def test_clients_may_be_numbers(client, name):
    session = client.create(name, parameters=W, federation={"cohort": [0, 1]})
    assert session.create_token(0)["client"] == "0"
    for who in (0, 1):
        assert next(session.rounds(who)).submit({"w": [2.0 * who]})
    assert (session.parameters()["w"], session.history()[-1]["participants"]) == ([1], ["0", "1"])
