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

    def load_state():
        with optim.preserve_state_dtype_on_load(False):  # Until it is resumed, this is plain torch.
            again.load_state_dict(state)

    actions = {
        "model": lambda: load_weights(again, weights),
        "resume": lambda: remote(again, name, if_exists="resume", **settings),
        "optimizer": load_state,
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


def scalar(value=0.0, dtype=torch.float64):
    return torch.nn.Parameter(torch.tensor([value], dtype=dtype))


def climb(optimizer, steps):
    for _ in range(steps):
        for weight in held(optimizer):
            weight.grad = -torch.ones_like(weight)
        optimizer.step()


@pytest.mark.parametrize("added_at", [10, 23])
def test_a_group_that_is_added_on_either_side_of_the_checkpoint_goes_back_too(client, name, added_at):
    def script(saved, last):
        first, second = (scalar(value) for value in (saved[0] if saved else (0, 0)))
        optimizer = remote(optim.SGD([first], lr=1), name, client=client, if_exists="resume")
        if saved:
            if added_at < 20:
                optimizer.add_param_group({"params": [second]})
            optimizer.load_state_dict(saved[1])
        for step in range(optimizer.steps, last):
            if step == added_at:
                optimizer.add_param_group({"params": [second]})
            if step == 20:
                saved = (first.item(), second.item()), optimizer.state_dict()
            climb(optimizer, 1)
        return saved, [first.item(), second.item()]

    assert script(script(None, 27)[0], 40)[1] == [40, 40 - added_at]


def test_a_checkpoint_that_lost_its_extras_is_known_by_its_count_of_steps(client, name):
    local, first = optim.Adam([scalar()]), remote(optim.Adam([scalar()]), name, client=client)
    climb(first, 4)
    weights, state = checkpoint(first)
    del state["param_groups"][0]["gradwire"]
    climb(first, 3)
    again = optim.Adam([scalar(weights[0].item())])
    again.load_state_dict(state)
    climb(remote(again, name, client=client, if_exists="resume"), 8)
    climb(local, 12)
    assert_follows(again, local)


def test_going_back_does_not_put_the_script_s_own_rate_under_the_session_s_schedule(client, name):
    optimizer = remote(
        optim.SGD([scalar()], lr=1), name, client=client, schedule={"name": "exponential", "rate": 0.5}
    )
    climb(optimizer, 2)
    optimizer.param_groups[0]["lr"] = 8
    weights, state = checkpoint(optimizer)
    climb(optimizer, 2)
    load_weights(optimizer, weights)
    optimizer.load_state_dict(state)
    climb(optimizer, 1)
    assert held(optimizer)[0].item() == 1 + 0.5 + 8


def test_pushing_an_edit_keeps_the_other_elements_masters(client, name):
    weight = torch.nn.Parameter(torch.ones(2, dtype=torch.bfloat16))
    optimizer = remote(optim.SGD([weight], lr=2**-12), name, client=client)
    for step in range(32):
        climb(optimizer, 1)
        weight.data[1] = step
        optimizer.push()
    assert weight[0].item() == 1 + 32 * 2**-12


def test_dropping_a_named_parameter_renames_no_other(client, name):
    optimizer = remote(optim.SGD([("a", scalar(1)), ("b", scalar(2))], lr=1), name, client=client)
    optimizer.param_groups[0]["params"].pop(0)
    climb(optimizer, 1)
    assert dict(optimizer.session.parameters()) == {"b": [3]}
