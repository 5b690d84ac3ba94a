"""What training loops do around `step`."""

import copy
import pickle
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler

import gradwire
from gradwire.torch import remote
from tests.support.twins import assert_follows, feed, held, parameters, train

adam = partial(optim.Adam, lr=0.1)


def grouped(params, kind=optim.AdamW, **options):
    # As patterns, these names would match one another.
    first, second, third = zip(("w0", "w[0]", "w*"), params, strict=True)
    groups = [{"params": [first]}, {"params": [second], "lr": 0.3}, {"params": [third], "weight_decay": 0}]
    return kind(groups, **{"lr": 0.1, "weight_decay": 0.2, **options})


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("first", ["scheduler", "remote"])
@pytest.mark.parametrize(
    ("make", "schedule"),
    [
        (grouped, partial(lr_scheduler.OneCycleLR, max_lr=[0.1, 0.2, 0.3], total_steps=8)),
        (
            partial(grouped, kind=optim.SGD),
            partial(lr_scheduler.CyclicLR, base_lr=0, max_lr=1, step_size_up=2),
        ),
        (grouped, partial(lr_scheduler.LambdaLR, lr_lambda=[lambda k: k / 3, lambda _: 1, lambda k: 0.5**k])),
        (
            lambda params: optim.Adam(params, lr=torch.tensor(0.1, dtype=torch.float64)),
            partial(lr_scheduler.CosineAnnealingLR, T_max=5),
        ),
    ],
    ids=["one-cycle", "cyclic", "lambda", "tensor-rate"],
)
def test_groups_follow_a_scheduler(client, name, make, schedule, first):
    local, ours = make(parameters()), make(parameters())
    if first == "remote":
        remote(ours, name, client=client)
    schedulers = [schedule(local), schedule(ours)]
    if first == "scheduler":
        remote(ours, name, client=client)
    for seed in range(7):
        for scheduler in schedulers:
            train(scheduler.optimizer, [seed])
            scheduler.step()
    assert_follows(ours, local)
    assert ours.session.status()["step"] == 7


def test_a_rate_that_rounding_took_below_zero_is_zero(twins):
    pair = twins(adam)
    for optimizer in pair:
        scheduler = lr_scheduler.LinearLR(optimizer, start_factor=0.1, end_factor=0, total_iters=5)
        for seed in range(6):
            train(optimizer, [seed])
            scheduler.step()
        assert scheduler.get_last_lr()[0] < 0
    pair.check()


def test_a_step_sends_only_what_differs_from_the_session(twins, monkeypatch):
    ours, sent, step = twins(grouped).remote, [], gradwire.Session.step
    monkeypatch.setattr(
        gradwire.Session, "step", lambda *a, **fields: sent.append(fields) or step(*a, **fields)
    )
    train(ours, [0])
    ours.param_groups[2]["lr"] = 0.5
    train(ours, [1])
    assert [
        {key: value for key, value in fields.items() if value and key != "session_id"} for fields in sent
    ] == [
        {},
        {"base_version": 1, "groups": [{"match": ["w[*]"], "optimizer": {"lr": 0.5}}]},
    ]


def test_a_group_is_added(twins):
    pair = twins(adam)
    pair.train(2)
    for optimizer in pair:
        optimizer.add_param_group({"params": []})
        optimizer.add_param_group({"params": parameters([(2, 2), ()], seed=1), "lr": 0.5, "amsgrad": True})
    pair.train(3)
    pair.check()
    assert [record["step"] for record in pair.remote.session.history() if record.get("step")] == [
        1,
        2,
        3,
        4,
        5,
    ]


def test_a_refused_group_is_not_added(twins):
    pair = twins(adam)
    with pytest.raises(gradwire.Invalid, match="lr"):
        pair.remote.add_param_group({"params": parameters([(2,)], seed=1), "lr": -1})
    for optimizer in pair:
        optimizer.add_param_group({"params": parameters([(5,)], seed=2)})
    pair.train(2)
    pair.check()


def test_names_that_repeat_stay_apart(twins):
    pair = twins(lambda params: adam([("running_mean", parameter) for parameter in params]))
    pair.train(2)
    pair.check()


def test_a_closure_runs_with_gradients_and_hooks_run_once(twins):
    pair, calls = twins(adam), []
    pair.remote.register_step_pre_hook(lambda *_: calls.append(pair.remote.steps))
    pair.remote.register_step_post_hook(lambda *_: calls.append(pair.remote.steps))

    def closure(optimizer):
        loss = sum(parameter.square().sum() for parameter in held(optimizer))
        loss.backward()
        return loss

    with torch.no_grad():
        expected, loss = (optimizer.step(partial(closure, optimizer)) for optimizer in pair)
    assert loss == expected
    assert calls == [0, 1]
    pair.check()


def test_metrics_reach_the_history(twins):
    ours = twins(adam).remote
    feed(ours, 0)
    ours.step(metrics={"loss": torch.tensor(0.25, requires_grad=True)})
    assert ours.session.history()[-1]["metrics"] == {"loss": 0.25}


def test_no_gradient_is_no_step(twins):
    ours = twins(adam).remote
    ours.step()
    assert ours.session.status()["step"] == 0


def test_autograd_sees_that_a_step_wrote_the_weights(twins):
    ours = twins(adam).remote
    loss = held(ours)[0].square().sum()
    train(ours, [0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_nan_gradient_is_refused_and_the_run_goes_on(twins):
    pair = twins(adam)
    feed(pair.remote, 0)
    held(pair.remote)[1].grad[2] = torch.nan
    with pytest.raises(gradwire.NotFinite, match="'1'"):
        pair.remote.step()
    pair.train(2)
    pair.check()


@pytest.mark.parametrize("fused", [False, True])
def test_grad_scaler_unscales_and_skips(twins, fused):
    pair = twins(partial(optim.SGD, lr=0.1, momentum=0.9, fused=fused), dtype=torch.float32)
    for optimizer in pair:
        scaler = torch.amp.GradScaler("cpu", init_scale=1024)
        for factor in (1, torch.inf, 1, 1):
            optimizer.zero_grad()
            scaler.scale(factor * sum(p.square().sum() for p in held(optimizer))).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 512
    pair.check(1e-6)
    assert pair.remote.session.status()["step"] == 3


def test_a_model_with_tied_frozen_and_channels_last_weights(client, name):
    torch.manual_seed(0)
    local = nn.Sequential(*(nn.Conv2d(3, 3, 3, padding=1) for _ in range(3)))
    local[2].weight = local[0].weight
    local[1].requires_grad_(False)
    local.to(torch.float64, memory_format=torch.channels_last)
    ours, images = copy.deepcopy(local), torch.randn(2, 3, 4, 4, dtype=torch.float64)
    optimizers = [adam(local.parameters()), remote(adam(ours.parameters()), name, client=client)]
    for step in range(4):
        for model, optimizer in zip((local, ours), optimizers, strict=True):
            model[1].requires_grad_(step >= 2)
            optimizer.zero_grad()
            model(images).square().mean().backward()
            optimizer.step()

    torch.testing.assert_close(ours.state_dict(), local.state_dict(), rtol=0, atol=1e-12)
    assert ours[0].weight.is_contiguous(memory_format=torch.channels_last)
    assert optimizers[1].state_dict()["state"][0]["exp_avg"].stride() == ours[0].weight.stride()


def test_complex_parameters(twins):
    pair = twins(adam, dtype=torch.complex128)
    pair.train(3)
    pair.check()
    torch.testing.assert_close(pair.remote.state_dict()["state"], pair.local.state_dict()["state"])


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda optimizer: pickle.loads(pickle.dumps(optimizer))]
)
def test_a_copy_is_a_local_optimizer_that_goes_on_alone(twins, duplicate):
    pair = twins(adam)
    pair.train(2)
    copied = duplicate(pair.remote)
    assert type(copied) is optim.Adam
    train(copied, [2, 3])
    assert pair.remote.session.status()["step"] == 2
    pair.train(2)
    pair.check()
    assert_follows(copied, pair.local)
