"""What one script's resuming, regrouping or remaking of a session must leave alone."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import optim

import gradwire
from gradwire.torch import remote
from tests.support.twins import assert_follows, parameters, train

adam = partial(optim.Adam, lr=0.1)


def grouped(tensors, split=1, lr=0.1):
    return adam([{"params": tensors[:split]}, {"params": tensors[split:], "lr": 0.3, "eps": 0.1}], lr=lr)


@pytest.fixture
def resume(client, name):
    return partial(remote, name=name, client=client, if_exists="resume")


def test_resuming_leaves_the_first_scripts_steps_alone(twins, resume):
    pair = twins(grouped)
    resume(adam(parameters(), lr=5.0))
    pair.train(2)
    pair.check()


@pytest.mark.parametrize("make", [adam, partial(grouped, split=2, lr=0.7), partial(grouped, lr=0.7)])
def test_a_resumed_script_steps_by_its_own_groups(twins, resume, make):
    twins(grouped)
    local, ours = make(parameters()), resume(make(parameters()))
    for optimizer in (local, ours):
        train(optimizer, range(3))
    assert_follows(ours, local)


def test_a_plain_step_carries_no_overrides(twins):
    ours = twins(grouped).remote
    assert not any(ours._sync.hyperparameters.overrides(ours.param_groups).values())


def test_one_groups_new_rate_and_numpy_betas_reach_no_other(twins):
    pair = twins(grouped)
    for optimizer in pair:
        optimizer.param_groups[0].update(lr=0.02, betas=np.array([0.5, 0.9]))
    pair.train(3)
    pair.check()


def test_another_runs_state_is_never_returned(twins, client, name):
    ours = twins(adam).remote
    train(remote(adam(parameters()), name, client=client, if_exists="replace"), [0])
    for read in (ours.state_dict, lambda: ours.state):
        with pytest.raises(gradwire.Stale):
            read()


def test_a_refused_group_leaves_nothing_behind(twins):
    pair = twins(adam)
    pair.train(2)
    before = pair.remote.session.status()
    with pytest.raises(gradwire.Invalid, match="lr"):
        pair.remote.add_param_group({"params": parameters([(2,)]), "lr": -1})
    assert pair.remote.session.status()["tensors"] == before["tensors"]
    for optimizer in pair:
        optimizer.add_param_group({"params": parameters([(2,)]), "lr": 0.5})
    pair.train(2)
    pair.check()
    assert pair.remote.session.status()["id"] == before["id"]


@pytest.mark.parametrize("how", ["load", "edit"])
def test_remaking_a_resumed_session_keeps_the_groups_yet_to_be_added(twins, resume, how):
    pair = twins(adam)
    for optimizer in pair:
        optimizer.add_param_group({"params": parameters([(2,)]), "lr": 0.5})
    pair.train(2)
    pair.remote = resume(adam(parameters()))
    if how == "load":
        pair.remote.load_state_dict(adam(parameters()).state_dict())
    else:
        pair.remote.state.clear()
    for parameter in pair.local.param_groups[0]["params"]:
        del pair.local.state[parameter]
    pair.remote.add_param_group({"params": parameters([(2,)], seed=5), "lr": 0.5})
    pair.train(2)
    pair.check()


def test_a_group_that_comes_back_has_its_state(twins):
    pair = twins(grouped)
    pair.train(2)
    groups = [optimizer.param_groups.pop() for optimizer in pair]
    pair.train(2)
    assert list(pair.remote.state_dict()["state"]) == [0]
    for optimizer, group in zip(pair, groups, strict=True):
        optimizer.param_groups.append(group)
    pair.train(2)
    pair.check()


def test_editing_state_keeps_the_count_of_steps(twins):
    pair = twins(adam)
    pair.train(2, skip=[0])
    pair.train(2, skip=[1, 2])
    next(iter(pair.remote.state.values()))["exp_avg"].zero_()
    pair.train()
    assert pair.remote.steps == 5


@pytest.mark.parametrize("caught_up", [False, True])
def test_an_edit_never_erases_another_writer_s_steps(resume, caught_up):
    def writer():
        weights = [torch.nn.Parameter(torch.zeros(1)) for _ in range(2)]
        return weights, resume(optim.SGD(weights, lr=1), max_staleness=100)

    def climb(optimizer, weight):
        optimizer.zero_grad()
        weight.grad = -torch.ones(1)
        optimizer.step()

    (theirs, first), (ours, second) = writer(), writer()
    for _ in range(10):
        climb(first, theirs[0])
    if caught_up:  # It then knows the latest version, but not the other tensor's value.
        climb(second, ours[1])
    ours[0].data.clamp_(min=0.5)
    for write in (partial(climb, second, ours[0]), second.push):
        with pytest.raises(gradwire.Stale):
            write()
    second.pull()
    climb(second, ours[0])
    assert ours[0].item() == 11


def test_no_step_bypasses_a_federation(client, name, resume):
    with pytest.raises(gradwire.Invalid, match="round"):
        resume(adam(parameters()), federation={"quorum": 2})
    model = {str(index): weight.detach() for index, weight in enumerate(parameters())}
    client.create(name, optimizer={"name": "adam"}, parameters=model, federation={"quorum": 2})
    with pytest.raises(gradwire.Invalid, match="federated"):
        resume(adam(parameters()))


@pytest.mark.parametrize(
    "wrong",
    [
        {"client": "http://127.0.0.1:8750"},
        {"client": gradwire.AsyncClient()},
        {"optimizer": torch.nn.Linear(1, 1)},
        {"optimizer": optim.Adam},
        {"name": None},
        {"if_exists": ["resume"]},
        {"clip": object()},
        {"key": "k"},
        {"lr": 0.1},
    ],
    ids=lambda wrong: next(iter(wrong)),
)
def test_a_wrong_argument_is_invalid(client, name, wrong):
    with pytest.raises(gradwire.Invalid):
        remote(**{"optimizer": adam(parameters()), "name": name, "client": client, **wrong})
