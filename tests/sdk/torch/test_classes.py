"""Every class of torch.optim, against itself."""

import copy
import inspect
import io
from functools import partial

import pytest
import torch
from torch import optim

import gradwire
from gradwire.torch import _rules, remote
from tests.support.twins import assert_follows, held, parameters, train

OPTIONS = {
    optim.SGD: {"lr": 0.1, "momentum": 0.8, "dampening": 0.3, "weight_decay": 0.1},
    optim.Adagrad: {"lr_decay": 0.1, "initial_accumulator_value": 0.2, "maximize": True},
    optim.Adadelta: {"rho": 0.7, "eps": 1e-3, "weight_decay": 0.1},
    optim.RMSprop: {"alpha": 0.9, "momentum": 0.5, "centered": True},
    optim.Adam: {"lr": 0.05, "betas": (0.8, 0.7), "amsgrad": True, "weight_decay": 0.1},
    optim.AdamW: {"lr": 0.05, "eps": 1e-2, "weight_decay": 0.2},
    optim.SparseAdam: {"lr": 0.05, "eps": 1e-2},
    optim.Adamax: {"lr": 0.05, "betas": (0.5, 0.9)},
    optim.NAdam: {"lr": 0.05, "momentum_decay": 0.1, "weight_decay": 0.1, "decoupled_weight_decay": True},
    optim.RAdam: {"lr": 0.05, "betas": (0.9, 0.99)},
    optim.ASGD: {"lr": 0.1, "lambd": 0.1, "t0": 2},
    optim.Rprop: {"etas": (0.4, 1.5), "step_sizes": (1e-3, 0.02)},
    optim.Adafactor: {"lr": 0.1, "beta2_decay": -0.5, "d": 1.5, "weight_decay": 0.1},
    optim.Muon: {"lr": 0.02, "momentum": 0.8, "adjust_lr_fn": "match_rms_adamw"},
}
# torch keeps some scalars of NAdam and ASGD in float32, and iterates Muon in bfloat16.
TOLERANCE = {optim.NAdam: 1e-7, optim.ASGD: 1e-7, optim.Muon: 2e-3}
MATRICES = ((4, 3), (1, 3), (2, 5))

each_class = pytest.mark.parametrize("kind", OPTIONS, ids=lambda kind: kind.__name__)


def shapes(kind):
    return {"shapes": MATRICES} if kind is optim.Muon else {}


def test_the_table_has_all_of_torch_that_needs_no_closure():
    classes = {kind for kind in vars(optim).values() if isinstance(kind, type)}
    assert classes - OPTIONS.keys() == {optim.Optimizer, optim.LBFGS}


@each_class
def test_the_adapter_knows_every_option(kind):
    assert inspect.signature(kind).parameters.keys() <= _rules._OPTIONS | _rules._NOT_ARITHMETIC


@each_class
@pytest.mark.parametrize("defaults", [True, False], ids=["defaults", "options"])
def test_follows_torch(twins, kind, defaults):
    pair = twins(partial(kind, **({} if defaults else OPTIONS[kind])), **shapes(kind))
    pair.train(2, skip=[1])
    pair.train(3)
    for optimizer in pair:
        optimizer.param_groups[0]["lr"] *= 0.5
    pair.train(3, skip=[0])

    pair.check(TOLERANCE.get(kind, 1e-12))
    assert isinstance(pair.remote, kind)
    assert pair.remote.session.status()["step"] == pair.remote.steps == 8


@each_class
def test_state_dict_is_torchs(twins, kind):
    pair = twins(partial(kind, **OPTIONS[kind]), **shapes(kind))
    pair.train(1, skip=[0, 1])
    pair.train(3, skip=[1])

    ours, theirs = pair.remote.state_dict(), pair.local.state_dict()
    del ours["param_groups"][0]["gradwire"]
    assert ours["param_groups"] == theirs["param_groups"]
    torch.testing.assert_close(ours["state"], theirs["state"], rtol=1e-6, atol=TOLERANCE.get(kind, 1e-12))


@each_class
def test_a_run_moves_from_local_to_remote_and_back(client, name, kind):
    def successor(earlier, wrap):
        file = io.BytesIO()
        torch.save(earlier.state_dict(), file)
        file.seek(0)
        later = wrap(kind(parameters(**shapes(kind), seed=1)))  # the hyperparameters come from the file
        with optim.preserve_state_dtype_on_load(False):
            later.load_state_dict(torch.load(file))
        for parameter, saved in zip(held(later), held(earlier), strict=True):
            parameter.data.copy_(saved)
        return later

    unbroken, moved = (kind(parameters(**shapes(kind)), **OPTIONS[kind]) for _ in range(2))
    train(unbroken, range(9))
    train(moved, range(3))
    moved = successor(moved, partial(remote, name=name, client=client))
    train(moved, range(3, 6))
    moved = successor(moved, lambda local: local)
    train(moved, range(6, 9))
    assert_follows(moved, unbroken, TOLERANCE.get(kind, 1e-12))


@each_class
def test_an_optimizer_brings_the_state_that_it_has(client, name, kind):
    local = kind(parameters(**shapes(kind)), **OPTIONS[kind])
    train(local, range(3), skip=[2])
    moved = remote(copy.deepcopy(local), name, client=client)
    for optimizer in (local, moved):
        train(optimizer, range(3, 6))
    assert_follows(moved, local, TOLERANCE.get(kind, 1e-12))


class OtherDefaults(optim.AdamW):
    def __init__(self, params):
        super().__init__(params, lr=0.3)


class OwnStep(optim.Adam):
    def step(self, closure=None):
        return super().step(closure)


def test_a_subclass_that_keeps_the_step_runs(twins):
    pair = twins(OtherDefaults)
    pair.train(2)
    pair.check()


def patched(params):
    optimizer = optim.Adam(params)
    optimizer.step = lambda: None
    return optimizer


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (optim.LBFGS, "LBFGS cannot run remotely; .* Adam"),
        (OwnStep, "OwnStep has a step of its own"),
        (patched, "Adam has a step of its own"),
        (lambda params: params, "list cannot run remotely"),
        (partial(optim.Adam, differentiable=True), "differentiable=False"),
        (lambda params: optim.SGD([params[0], torch.nn.Parameter(params[0].data)]), "the same memory"),
        (lambda _: optim.SGD([torch.empty(2, device="meta")]), "on meta cannot be sent"),
    ],
)
def test_what_the_service_cannot_run_is_refused(client, name, make, message):
    with pytest.raises(gradwire.Invalid, match=message):
        remote(make(parameters()), name, client=client)
    with pytest.raises(gradwire.NotFound):
        client.session(name).status()
