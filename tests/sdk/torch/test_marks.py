"""`model=`, `track` and `mark`: an interrupted script ends with the same bits as an unbroken one."""

import copy
import math
import random
from collections import Counter, OrderedDict, defaultdict, deque

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import gradwire
from gradwire import _trees
from gradwire.torch import remote, tensors_of
from gradwire.torch._position import Position, Positioned
from gradwire.torch._tracked import TorchTypes

nn = torch.nn


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))


def script(client, run, dies=None, total=12, every=1, order=1):
    random.seed(0)
    np.random.seed(0)
    model = network()
    local = torch.optim.AdamW(list(model.parameters())[::order], lr=0.1)
    optimizer = remote(local, run, model=model, client=client, if_exists="resume")
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 2, 4])
    noise = np.random.default_rng(0)
    optimizer.track(scheduler=scheduler, noise=noise)
    for iteration in range(optimizer.iterations, total):
        x = torch.randn(16, 3) + random.random() + np.random.rand() + noise.random()
        model(x).square().mean().backward()
        if iteration % every == every - 1:
            optimizer.step()
            optimizer.zero_grad()
            model[3].bias.data.clamp_(min=0)
            scheduler.step()
        if iteration == dies:
            return None
        optimizer.mark("half" if iteration == 5 else None)
    return tensors_of(model)


def assert_same(got, wanted):
    assert {name: t.tobytes() for name, t in got.items()} == {name: t.tobytes() for name, t in wanted.items()}


@pytest.mark.parametrize("every", [1, 3])
def test_an_interrupted_script_ends_as_an_unbroken_one(client, name, every):
    for dies, order in ((0, 1), (4, -1), (5, 1), (10, -1)):
        script(client, name, dies, every=every, order=order)
    unbroken = script(client, f"{name}-unbroken", every=every)
    assert_same(script(client, name, every=every), unbroken)


def test_only_track_rewinds_and_it_keeps_the_present(client, name):
    script(client, name, dies=3)
    session = client.session(name)
    version = session.status()["version"]
    model = network()
    evaluator = remote(
        torch.optim.AdamW(model.parameters()), name, model=model, client=client, if_exists="resume"
    )
    assert (evaluator.iterations, evaluator.steps, session.status()["version"]) == (3, 4, version)
    assert_same(tensors_of(model), session.parameters())
    assert model[1].num_batches_tracked == 4
    script(client, name, total=3)
    assert (session.label("before-resume").version, session.status()["step"]) == (version, 3)


def test_the_owners_rewind_leads_to_that_versions_mark_or_voids_the_mark(client, name):
    unbroken = script(client, name)
    session = client.session(name)
    session.rewind("half")
    assert_same(script(client, name), unbroken)
    assert len([record for record in session.history() if "lr" in record]) == 18

    session.keep("plain")
    script(client, name, total=14)
    session.rewind("plain")
    with pytest.warns(UserWarning, match="no mark"):
        assert_same(script(client, name, total=12), unbroken)


def test_without_marks_the_buffers_go_with_each_step(client, name):
    def run(session, steps):
        model = torch.nn.ModuleDict({"net": network()[:2].double()})
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        if session:
            optimizer = remote(
                optimizer, session, model=model, client=client, if_exists="resume", max_staleness=2
            )
        for step in steps:
            optimizer.zero_grad()
            model["net"](torch.arange(12.0).double().reshape(4, 3).sin() + step)[0].sum().backward()
            optimizer.step()
        return tensors_of(model)

    run(name, range(3))
    resumed = run(name, range(3, 6))
    for key, wanted in run(None, range(6)).items():
        np.testing.assert_allclose(resumed[key], wanted, atol=1e-5)


def test_a_scripts_own_checkpoint_keeps_its_own_buffers(client, name):
    def make(saved=None):
        model = network()
        if saved:
            model.load_state_dict(saved)
        return model, remote(
            torch.optim.Adam(model.parameters()), name, model=model, client=client, if_exists="resume"
        )

    model, optimizer = make()
    for step in range(4):
        model(torch.randn(4, 3)).sum().backward()
        optimizer.step()
        if step == 1:
            weights, state = {k: v.clone() for k, v in model.state_dict().items()}, optimizer.state_dict()
    model, optimizer = make(weights)
    optimizer.load_state_dict(state)
    assert all(torch.equal(value, weights[key]) for key, value in model.state_dict().items())


def test_what_cannot_be_resumed_is_refused_before_anything_changes(client, name):
    script(client, name, dies=3)
    model = network()
    groups = [{"params": model[:2].parameters()}, {"params": model[3].parameters()}]
    optimizer = remote(torch.optim.AdamW(groups), name, model=model, client=client, if_exists="resume")
    with pytest.raises(gradwire.Invalid, match="loader is a list"):
        optimizer.track(loader=[])
    with pytest.raises(gradwire.Conflict, match="same groups"):
        optimizer.track()
    assert optimizer.session.status()["step"] == 4


keys = st.one_of(
    st.integers(), st.text(max_size=3), st.none(), st.tuples(st.integers()), st.binary(max_size=2)
)
trees = st.recursive(
    keys
    | st.floats(allow_nan=False)
    | st.booleans()
    | st.frozensets(st.integers(), max_size=1)
    | st.just(range(2, 9, 3)),
    lambda inner: st.one_of(
        *(st.lists(inner, max_size=3).map(kind) for kind in (list, tuple, lambda items: deque(items, 5))),
        *(
            st.dictionaries(keys, inner, max_size=3).map(kind)
            for kind in (dict, OrderedDict, lambda d: defaultdict(list, d))
        ),
        st.dictionaries(keys, st.integers(), max_size=2).map(Counter),
    ),
)


@given(trees)
def test_a_state_comes_back_with_its_types(tree):
    assert repr(_trees.unpack(_trees.pack(tree, TorchTypes()), TorchTypes())) == repr(tree)


def test_tensors_come_back_and_an_object_is_refused_by_its_path():
    tensors = [
        torch.tensor([1.5, math.inf]).bfloat16(),
        torch.tensor(1j),
        torch.eye(2).to_sparse(),
        torch.half,
        np.float32(2),
    ]
    assert repr(_trees.unpack(_trees.pack(tensors, TorchTypes()), TorchTypes())) == repr(tensors)
    with pytest.raises(gradwire.Invalid, match="a/b holds a function"):
        _trees.pack({"a": {"b": lambda: 0}}, TorchTypes())


def test_a_loader_that_keeps_its_place_can_be_copied():
    assert list(copy.copy(Positioned([1, 2], Position(), lambda: 0))) == [1, 2]
