"""Changes that the adapter did not make: by the script, by an earlier run, or by another writer."""

from collections import defaultdict
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import optim

import gradwire
from gradwire.torch import remote
from tests.support.twins import Twins, assert_follows, held, parameters, train

adam = partial(optim.Adam, lr=0.1)


def rebind(parameter):
    parameter.data = parameter.data * 0.5


def rebuild(optimizer):
    """Uploads the state again, unchanged."""
    optimizer.state = optimizer.state


EDITS = {
    "tracked": torch.no_grad()(lambda parameter: parameter.clamp_(-0.3, 0.3)),
    "data": lambda parameter: parameter.data.clamp_(-0.3, 0.3),
    "numpy": lambda parameter: parameter.detach().numpy().fill(0.1),
    "rebound": rebind,
    "moved": lambda parameter: parameter.share_memory_().data.add_(1),
}
ACTIONS = st.one_of(
    st.tuples(st.sampled_from(list(EDITS)), st.integers(0, 2)),
    st.tuples(st.just("step"), st.sets(st.integers(0, 2))),
    st.tuples(st.sampled_from(["push", "reload"]), st.none()),
)


@settings(max_examples=40)
@given(st.lists(ACTIONS, max_size=10))
def test_no_order_of_edits_and_steps_loses_an_edit(client, actions):
    pair = Twins(client, "edits", adam)
    try:
        for action, argument in actions:
            if action == "step":
                pair.train(skip=argument)
            elif action == "push":
                pair.remote.push()
            elif action == "reload":
                rebuild(pair.remote)
            else:
                for optimizer in pair:
                    EDITS[action](held(optimizer)[argument])
            pair.check()
        pair.train()
        pair.check()
    finally:
        pair.remote.session.delete()


@pytest.mark.parametrize("place", [0, 300_000, -1])
def test_one_edited_element_of_a_large_tensor_is_found(twins, place):
    pair = twins(adam, shapes=[(600, 1000)])
    pair.train()
    for optimizer in pair:
        held(optimizer)[0].data.view(-1)[place] = 9
    pair.train()
    pair.check(1e-9)


def test_edits_to_frozen_layers_reach_the_session(twins):
    ours = twins(adam).remote
    train(ours, [0], skip=[1])
    EDITS["tracked"](held(ours)[1])
    train(ours, [1], skip=[1])
    np.testing.assert_array_equal(ours.session.parameters()["1"], held(ours)[1].data)
    held(ours)[1].data.fill_(2)
    ours.push()
    np.testing.assert_array_equal(ours.session.parameters()["1"], [2, 2, 2])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_model_learns_from_steps_below_its_precision(client, name, dtype):
    weights = torch.nn.Parameter(torch.ones(2, dtype=dtype))
    ours = remote(optim.SGD([weights], lr=2**-13), name, client=client)
    weights.grad = torch.ones_like(weights)
    for step in range(32):
        weights.data[1] = 3 + step % 2  # neither an edit beside it nor a reload may cost the master
        if step % 8 == 7:
            rebuild(ours)
        ours.step()
    assert weights.dtype == dtype
    assert weights.tolist() == [1 - 32 * 2**-13, 4]


@pytest.mark.filterwarnings("error::FutureWarning")
def test_the_state_of_a_16_bit_model_is_not_rounded_by_a_reload(twins):
    ours = twins(adam, dtype=torch.bfloat16).remote
    train(ours, range(3))
    saved = ours.state_dict()
    train(ours, [3])
    ours.load_state_dict(saved)
    torch.testing.assert_close(ours.state_dict()["state"], saved["state"], rtol=0, atol=0)
    assert saved["state"][0]["exp_avg"].dtype == torch.float32


def test_a_model_that_changes_dtype_takes_the_session_along(client, name):
    weights = torch.nn.Parameter(torch.ones(1))
    ours = remote(optim.SGD([weights], lr=1), name, client=client)
    weights.data = weights.data.double()
    weights.grad = torch.full_like(weights, 2**-40)
    ours.step()
    assert weights.item() == 1 - 2**-40


def prune(optimizer):
    """Drops a row of a parameter, and of its state."""
    group = optimizer.param_groups[0]["params"]
    state = optimizer.state.pop(group[0])
    group[0] = torch.nn.Parameter(group[0].data[1:].clone())
    optimizer.state[group[0]] = {key: value[1:] if value.ndim else value for key, value in state.items()}


@pytest.mark.parametrize(
    "edit",
    [
        prune,
        lambda optimizer: optimizer.state.clear(),
        lambda optimizer: setattr(optimizer, "state", defaultdict(dict)),
        lambda optimizer: optimizer.state[held(optimizer)[1]]["exp_avg"].zero_(),
        lambda optimizer: optimizer.param_groups[0]["params"].pop(0),
    ],
    ids=["pruned", "cleared", "assigned", "zeroed", "dropped"],
)
def test_edits_to_the_optimizer_itself_count(twins, edit):
    pair = twins(adam)
    pair.train(2)
    for optimizer in pair:
        edit(optimizer)
    pair.train(2)
    pair.check()


def test_looking_at_the_state_writes_nothing(twins):
    pair = twins(adam)
    for _ in range(2):
        pair.train()
        torch.testing.assert_close(*(list(optimizer.state.values()) for optimizer in pair))
    pair.remote.load_state_dict(pair.remote.state_dict())
    assert pair.remote.session.status()["version"] == 2


def test_loaded_names_do_not_rename_the_sessions_tensors(twins, client, name):
    ours, named = twins(adam).remote, adam(zip("abc", parameters(), strict=True))
    train(named, [0])
    ours.load_state_dict(named.state_dict())
    assert remote(adam(parameters()), name, client=client, if_exists="resume").steps == 1


def test_a_refused_state_dict_changes_nothing(twins):
    pair, other = twins(adam), optim.Adam(parameters([(4, 3), (7,), (2, 5)]), lr=5)
    pair.train(2)
    train(other, [0])
    with pytest.raises(gradwire.Invalid, match="shape"):
        pair.remote.load_state_dict(other.state_dict())
    pair.train(2)
    pair.check()


def test_a_script_run_twice_must_choose(twins, client, name):
    pair = twins(adam)
    pair.train(3)
    again = adam(parameters(seed=1))
    with pytest.raises(gradwire.AlreadyExists, match=r'step 3.*"resume".*"replace"'):
        remote(again, name, client=client)
    assert type(again) is optim.Adam

    pair.remote = remote(again, name, client=client, if_exists="resume")
    assert again.steps == 3
    pair.check()
    pair.train(2)
    pair.check()

    fresh, replaced = adam(parameters()), remote(adam(parameters()), name, client=client, if_exists="replace")
    for optimizer in (fresh, replaced):
        train(optimizer, [0])
    assert_follows(replaced, fresh)


def test_resuming_takes_the_scripts_rates_and_the_groups_added_later(client, name):
    def run(lr, wrap):
        optimizer = wrap(optim.Adam(parameters(), lr=lr))
        optimizer.add_param_group({"params": parameters([(2,)], seed=1), "lr": 0.3})
        return optimizer

    resume = partial(remote, name=name, client=client, if_exists="resume")
    local = run(0.1, lambda optimizer: optimizer)
    for optimizer in (local, run(0.1, resume)):
        train(optimizer, range(2))
    local.param_groups[0]["lr"], resumed = 0.2, run(0.2, resume)
    for optimizer in (local, resumed):
        train(optimizer, range(2, 4))
    assert_follows(resumed, local)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: optim.RAdam(parameters(seed=1)), "runs adam, so RAdam cannot"),
        (lambda: adam(parameters([(4, 3), (1,)], seed=1)), r"no tensor '1' of shape \[1\]"),
    ],
)
def test_another_rule_or_model_cannot_resume(twins, client, name, make, message):
    twins(adam)
    optimizer = make()
    with pytest.raises(gradwire.Conflict, match=message):
        remote(optimizer, name, client=client, if_exists="resume")
    assert_follows(optimizer, make(), 0)


@pytest.mark.parametrize("keep", ["theirs", "ours"])
def test_a_second_writer_is_noticed(twins, keep):
    pair = twins(adam)
    pair.train()
    pair.remote.session.set_parameters({"1": np.zeros(3)})
    pair.remote.session.configure(optimizer={"lr": 5})
    empty = adam(parameters()).state_dict()
    for write in (partial(train, seeds=[1]), lambda ours: ours.load_state_dict(empty)):
        with pytest.raises(gradwire.Stale, match=r"pull\(\).*push\(overwrite=True\)"):
            write(pair.remote)
    pair.check()

    if keep == "theirs":
        pair.remote.pull()
        held(pair.local)[1].data.zero_()
    else:
        pair.remote.push(overwrite=True)
    pair.train(2)
    pair.check()


def test_a_session_replaced_at_the_same_version_is_noticed(twins, client, name):
    pair = twins(adam)
    remote(adam(parameters(seed=1)), name, client=client, if_exists="replace")
    for optimizer in pair:
        held(optimizer)[0].data += 1
    for write in (partial(train, pair.remote, [0]), pair.remote.push):
        with pytest.raises(gradwire.Stale, match="replaced"):
            write()
    pair.remote.push(overwrite=True)
    pair.train(2)
    pair.check()


def test_other_settings_pass_through_and_outlive_a_reload(client, name):
    local, ours = adam(parameters()), remote(adam(parameters()), name, client=client, clip={"global_norm": 1})
    local.register_step_pre_hook(lambda *_: torch.nn.utils.clip_grad_norm_(held(local), 1) and None)
    for optimizer in (local, ours):
        train(optimizer, range(2))
        rebuild(optimizer)
        train(optimizer, range(2, 4))
    assert_follows(ours, local)
