"""Groups, overrides, schedules, clipping, noise and history, through the service."""

import fnmatch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import gradwire
from gradwire_workers.session.policy import Policy
from gradwire_workers.session.settings import Settings

SGD = {"name": "sgd", "lr": 1}


def test_groups_with_their_own_rules_follow_torch(client, name):
    rng = np.random.default_rng(0)
    start = {
        "a.weight": rng.normal(size=(3, 4)),
        "a.bias": rng.normal(size=3),
        "d[0].bias": rng.normal(size=2),
    }
    session = client.create(
        name,
        optimizer={"name": "adamw", "lr": 0.01, "weight_decay": 0.1},
        groups=[
            {"match": ["d[0].bias"], "optimizer": {"name": "rmsprop", "lr": 0.04}},
            {"match": ["*.bias"], "optimizer": {"weight_decay": 0}},
        ],
        schedule={"name": "exponential", "rate": 0.5, "every": 1},
        clip={"global_norm": 2},
        parameters=start,
    )
    local = {key: torch.tensor(value, requires_grad=True) for key, value in start.items()}
    groups = [{"params": [local["a.weight"]]}, {"params": [local["a.bias"]], "weight_decay": 0}]
    optimizers = [
        torch.optim.AdamW(groups, 0.01, weight_decay=0.1),
        torch.optim.RMSprop([local["d[0].bias"]], 0.04),
    ]
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5) for optimizer in optimizers]
    for _ in range(6):
        gradients = {key: rng.normal(size=value.shape) for key, value in start.items()}
        stepped = session.step(gradients)
        for key, tensor in local.items():
            tensor.grad = torch.tensor(gradients[key])
        norm = torch.nn.utils.clip_grad_norm_(local.values(), 2)
        for each in (*optimizers, *schedulers):
            each.step()
        assert stepped.info["gradient_norm"] == pytest.approx(norm.item(), rel=1e-14)
    for key, tensor in local.items():
        np.testing.assert_allclose(stepped[key], tensor.detach(), rtol=1e-12)


def test_a_group_follows_changes_to_what_it_does_not_set(client, name):
    groups = [{"match": "fast", "optimizer": {"lr": 4}}, {"match": "up", "optimizer": {"maximize": True}}]
    session = client.create(
        name, optimizer=SGD, groups=groups, parameters=dict.fromkeys(("w", "fast", "up"), 0)
    )
    ones = dict.fromkeys(("w", "fast", "up"), 1)
    session.configure(optimizer={"lr": 2})
    assert session.step(ones) == {"w": -2, "fast": -4, "up": 2}
    assert session.step(ones, optimizer={"lr": 8}) == {"w": -10, "fast": -12, "up": 10}
    assert session.step(ones, groups=[{"match": ["f*"], "optimizer": {"lr": 0}}]) == {
        "w": -12,
        "fast": -12,
        "up": 12,
    }
    with pytest.raises(gradwire.Invalid, match="'w' has state"):
        session.configure(groups=[{"match": ["w"], "optimizer": {"name": "adam"}}])


def test_a_rate_given_with_a_step_is_used_as_it_is_and_only_once(client, name):
    schedule = {"name": "exponential", "rate": 0.5, "every": 1}
    session = client.create(name, optimizer=SGD, schedule=schedule, parameters={"w": 0})
    replies = [session.step({"w": 1}, optimizer=given) for given in (None, {"lr": 3}, None)]
    assert [(reply.info["lr"], reply["w"]) for reply in replies] == [(1, -1), (3, -4), (0.25, -4.25)]
    session.configure(schedule=None)
    assert session.step({"w": 1}).info["lr"] == 1


@pytest.mark.parametrize("route", ["step", "report"])
def test_plateau_follows_torch_on_a_posted_metric(client, name, route):
    schedule = {"name": "plateau", "metric": "loss", "rate": 0.5, "patience": 1}
    session = client.create(name, optimizer=SGD, schedule=schedule, parameters={"w": 0})
    local = torch.optim.SGD([torch.zeros(1)], 1)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(local, factor=0.5, patience=1)
    for loss in (5, 4, 4, 4, 4, 3, 3, 3, 3, 3, 3):
        stepped = session.step({"w": 1}, metrics={"loss": loss} if route == "step" else None)
        if route == "report":
            session.report({"loss": loss})
        assert stepped.info["lr"] == local.param_groups[0]["lr"]
        scheduler.step(loss)
    assert stepped.info["lr"] < 0.5


@pytest.mark.parametrize(
    ("clip", "expected"),
    [
        ({"value": 3.5}, [3, -3.5, 3.5]),
        ({"norm": 10}, [3, -4, 10]),
        ({"global_norm": 6.5}, [1.5, -2, 6]),
        ({"global_norm": 14}, [3, -4, 12]),
        ({"value": 4, "norm": 2.5, "global_norm": 1.25 * 2**0.5}, [0.75, -1, 1.25]),
    ],
)
def test_clipping(client, name, clip, expected):
    optimizer = {**SGD, "preset": "optax"}
    session = client.create(name, optimizer=optimizer, clip=clip, parameters={"a": [0, 0], "b": 0})
    stepped = session.step({"a": [3, -4], "b": 12})
    assert [*-stepped["a"], -stepped["b"]] == pytest.approx(expected, rel=1e-14)
    assert stepped.info["gradient_norm"] == 13


@pytest.mark.parametrize(("dtype", "size"), [(np.float32, 1e19), (np.float64, 1e200)])
def test_gradients_whose_squares_overflow_are_still_clipped(client, name, dtype, size):
    session = client.create(
        name, optimizer=SGD, clip={"global_norm": 2}, parameters={"w": np.zeros(4, dtype)}
    )
    assert session.step({"w": np.full(4, size, dtype)})["w"] == pytest.approx([-1] * 4)


def test_noise_has_the_annealed_variance_and_depends_only_on_its_seed(client, name):
    def run(suffix, seed):
        zeros = {"a": np.zeros(50_000), "b": np.zeros(50_000)}
        noise = {"scale": 4, "decay": 2, "seed": seed}
        session = client.create(name + suffix, optimizer=SGD, noise=noise, parameters=zeros)
        return [session.step(zeros, parameters=zeros) for _ in range(3)]

    first = run("a", 1)
    same = run("b", 1)
    other = run("c", 2)
    assert [reply["a"].std() for reply in first] == pytest.approx([2, 2 / 2, 2 / 3], rel=0.02)
    assert all((one["a"] == two["a"]).all() for one, two in zip(first, same, strict=True))
    correlations = np.corrcoef([first[0]["a"], first[0]["b"], first[1]["a"], other[0]["a"]])
    assert abs(correlations - np.eye(4)).max() < 0.02


def test_history_holds_each_version_with_its_metrics(client, name):
    session = client.create(name, optimizer=SGD, parameters={"w": [0, 0]})
    for loss in (3, 2, 1):
        session.step({"w": [3, 4]}, metrics={"loss": np.float32(loss)})
    session.report({"accuracy": 0.5}, version=2)
    session.report({"accuracy": 0.75}, version=2)
    history = session.history()
    assert [record["metrics"] for record in history] == [
        {},
        {"loss": 3},
        {"loss": 2, "accuracy": 0.75},
        {"loss": 1},
    ]
    assert [(r["version"], r["lr"], r["gradient_norm"]) for r in history[1:]] == [
        (v, 1, 5) for v in (1, 2, 3)
    ]
    assert session.history(after=0, limit=2) == history[1:3]
    with pytest.raises(gradwire.Invalid, match="only at version 3"):
        session.report({"accuracy": 1}, version=4)


def test_another_patience_keeps_a_plateaus_reductions(client, name):
    schedule = {"name": "plateau", "metric": "loss", "rate": 0.5, "patience": 0}
    session = client.create(name, optimizer=SGD, schedule=schedule, parameters={"w": 0})
    for _ in range(3):
        session.step({"w": 1}, metrics={"loss": 1})
    session.configure(schedule=schedule | {"patience": 5})
    assert session.step({"w": 1}).info["lr"] == 0.25
    assert session.fork(f"{name}-adam", optimizer={"name": "adam", "lr": 1}).step({"w": 1}).info["lr"] == 1


def test_a_tensor_and_the_group_that_it_needs_come_in_one_write(client, http, name):
    session = client.create(name, optimizer={"name": "muon"}, parameters={"m": np.eye(2)})
    session.step({"m": np.eye(2)})
    body = {"parameters": {"b": [0]}, "add": True, "groups": [{"match": ["b"], "optimizer": SGD}]}
    http.put(f"/v1/sessions/{name}/parameters", json=body).raise_for_status()
    assert session.step({"b": [2]}) == {"b": [-2]}


def test_the_reported_settings_agree_with_their_session(client, name):
    groups = [{"match": ["b"], "optimizer": {"weight_decay": 0}}]
    status = client.create(name, optimizer={"name": "adamw"}, groups=groups, parameters={"b": 0}).status()
    assert client.create(name, if_exists="keep", **status["settings"]).status()["id"] == status["id"]


def test_changing_the_noise_keeps_the_rest_of_the_privacy_settings(client, name):
    privacy = {"clip_norm": 1, "noise_multiplier": 1, "delta": 1e-9}
    session = client.create(name, federation={"quorum": 2, "privacy": privacy}, parameters={"w": 0})
    status = session.configure(federation={"privacy": {"clip_norm": 1, "noise_multiplier": 2}})
    assert status["settings"]["federation"]["privacy"].items() >= (privacy | {"noise_multiplier": 2}).items()
    status = session.configure(federation={"privacy": {"clip_norm": 3}})
    assert [status["privacy"][field] for field in privacy] == [3, 2, 1e-9]


@given(
    st.lists(
        st.lists(st.sampled_from(["a", "ab", "b", "a*", "*b", "?", "[a]"]), min_size=1, max_size=2),
        max_size=5,
    )
)
def test_a_tensor_is_in_the_first_group_that_matches_it(matches):
    policy = Policy(Settings.parse({"optimizer": "sgd", "groups": [{"match": each} for each in matches]}))
    for name in ("a", "ab", "b", "[a]", "none"):
        taking = [
            i
            for i, each in enumerate(matches, 1)
            if any(p == name or fnmatch.fnmatchcase(name, p) for p in each)
        ]
        assert policy.group_of(name) == min(taking, default=0)
