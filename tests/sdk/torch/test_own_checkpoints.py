"""A script that keeps checkpoints of its own beside its session."""

import copy
import io
import itertools
from functools import partial

import pytest
import torch
from torch import optim

import gradwire
from gradwire.torch import remote
from tests.support.twins import assert_follows, held, parameters, train

OPTIMIZERS = {"sgd": partial(optim.SGD, lr=2**-10), "adam": partial(optim.Adam, lr=1e-3)}
FROZEN = [1]


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def checkpoint(optimizer):
    return through_a_file(([weight.detach() for weight in held(optimizer)], optimizer.state_dict()))


def load_weights(optimizer, weights):
    for weight, saved in zip(held(optimizer), weights, strict=True):
        weight.data.copy_(saved)  # The hardest kind to notice: torch does not count this write.


@pytest.mark.parametrize(
    "order", list(itertools.permutations(["model", "resume", "optimizer"])), ids="-".join
)
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_any_order_of_loading_and_resuming_gives_the_unbroken_run(client, name, kind, dtype, order):
    def fresh(seed):
        return OPTIMIZERS[kind](parameters(dtype=dtype, seed=seed))

    settings = {"client": client, "schedule": {"name": "exponential", "rate": 0.9}}
    unbroken, dying = (remote(fresh(0), run, **settings) for run in (f"{name}-unbroken", name))
    train(unbroken, range(12), FROZEN)
    train(dying, range(4), FROZEN)
    weights, state = checkpoint(dying)
    train(dying, range(4, 7), FROZEN)

    again = fresh(1)
    actions = {
        "model": lambda: load_weights(again, weights),
        "resume": lambda: remote(again, name, if_exists="resume", **settings),
        "optimizer": lambda: again.load_state_dict(state),
    }
    for action in order:
        actions[action]()
        if action == "resume":
            again.load_state_dict(again.state_dict())  # Accelerate does this as it wraps an optimizer.
    assert again.steps == 4
    train(again, range(4, 12), FROZEN)

    assert_follows(again, unbroken, 0)
    masters = [run.session.parameters(dtype="float64") for run in (again, unbroken)]
    torch.testing.assert_close(*map(dict, masters), rtol=0, atol=0)


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_checkpoint_of_plain_torch_does_the_same(client, name, kind):
    local = OPTIMIZERS[kind](parameters())
    train(local, range(4))
    weights, state = checkpoint(local)
    for steps in (3, 8):
        ours = OPTIMIZERS[kind](parameters(seed=1))
        load_weights(ours, weights)
        remote(ours, name, client=client, if_exists="resume").load_state_dict(state)
        train(ours, range(4, 4 + steps))
    train(local, range(4, 12))
    assert_follows(ours, local)


def test_an_earlier_state_without_its_model_is_refused_and_costs_no_weights(client, name):
    first = remote(optim.Adam(parameters()), name, client=client)
    train(first, range(2))
    state = checkpoint(first)[1]
    train(first, range(2, 4))
    again = remote(optim.Adam(parameters(seed=1)), name, client=client, if_exists="resume")
    again.load_state_dict(state)
    with pytest.raises(gradwire.Conflict, match=r"step 2.*Load the model"):
        train(again, [2])
    assert_follows(again, first, 0)
    again.push()
    train(again, [2])
    assert again.steps == 3


def test_state_that_a_run_began_with_does_not_undo_the_run(client, name):
    warm = remote(optim.Adam(parameters()), f"{name}-earlier", client=client)
    train(warm, range(2))
    first = remote(copy.deepcopy(warm), name, client=client, if_exists="resume")
    train(first, range(2, 5))
    again = remote(copy.deepcopy(warm), name, client=client, if_exists="resume")
    assert again.steps == 5
    assert_follows(again, first, 0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_state_dict_carries_the_masters_and_loads_in_plain_torch(client, name, dtype):
    def sgd():
        weight = torch.nn.Parameter(torch.ones(1, dtype=dtype))
        weight.grad = torch.ones_like(weight)
        return optim.SGD([weight], lr=2**-14)

    first = remote(sgd(), name, client=client)
    for _ in range(3):
        first.step()
    state = through_a_file(first.state_dict())
    plain, second = sgd(), remote(sgd(), f"{name}-second", client=client)
    for optimizer in (plain, second):
        optimizer.load_state_dict(state)
        optimizer.step()
    assert second.session.parameters(dtype="float32")["0"] == 1 - 4 * 2**-14


@pytest.mark.parametrize(
    "change",
    [
        lambda optimizer, saved: optimizer.load_state_dict(saved),
        lambda optimizer, saved: optimizer.state.clear(),
        lambda optimizer, saved: optimizer.param_groups[0]["params"].pop(0),
    ],
    ids=["loaded", "edited", "dropped"],
)
def test_changing_the_state_keeps_the_history_and_tokens(twins, change):
    ours = twins(optim.Adam).remote
    train(ours, [0])
    saved, token = checkpoint(ours)[1], ours.session.create_token("viewer")
    train(ours, [1, 2])
    change(ours, saved)
    train(ours, [3])
    assert [record["version"] for record in ours.session.history()] == list(range(6))
    assert [each["id"] for each in ours.session.tokens()] == [token["id"]]


def test_loading_state_does_not_overwrite_a_step_that_comes_between(twins, monkeypatch):
    ours = twins(optim.Adam).remote
    train(ours, [0])
    load = ours.session.load

    def after_another_writer(*arguments, **options):
        ours.session.step({"1": [1, 1, 1]})
        return load(*arguments, **options)

    monkeypatch.setattr(ours.session, "load", after_another_writer)
    with pytest.raises(gradwire.Stale):
        ours.load_state_dict(optim.Adam(parameters()).state_dict())
    assert ours.session.status()["step"] == 2
