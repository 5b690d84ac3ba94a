"""The drop-in with rules that torch lacks, and with averaged weights."""

import copy
import io

import prodigyopt
import pytest
import schedulefree
import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import gradwire
from gradwire.torch import ServerRule, remote

INPUTS = torch.randn(8, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def new_model(dtype=torch.float64):
    torch.manual_seed(0)
    return torch.nn.Linear(3, 2, dtype=dtype)


def groups(model):
    return [{"params": [model.bias], "weight_decay": 0.3}, {"params": [model.weight]}]


def train(model, optimizer, steps, scheduler=None):
    for _ in range(steps):
        optimizer.zero_grad()
        (model(INPUTS.to(model.weight.dtype)) - 1).square().mean().backward()
        optimizer.step()
        if scheduler:
            scheduler.step()


def weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def test_prodigy_with_groups_and_a_scheduler_follows_its_authors_class(client, name):
    ours, theirs = new_model(), new_model()
    named = remote(ServerRule(groups(ours), "Prodigy", d0=1e-3), name, client=client)
    for model, optimizer in [(ours, named), (theirs, prodigyopt.Prodigy(groups(theirs), d0=1e-3))]:
        train(model, optimizer, 8, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 12))
    assert optimizer.param_groups[0]["d"] > 0.01
    torch.testing.assert_close(weights(ours), weights(theirs), rtol=0, atol=1e-12)


def test_schedule_free_weights_are_loaded_for_evaluation_and_training_goes_on(client, name):
    ours, theirs = new_model(), new_model()
    optimizer = remote(ServerRule(ours.parameters(), "schedule_free_adamw", lr=0.1), name, client=client)
    authors = schedulefree.AdamWScheduleFree(theirs.parameters(), lr=0.1)
    for _ in range(2):
        authors.train()
        train(theirs, authors, 3)
        authors.eval()
        train(ours, optimizer, 3)
        own = weights(ours)
        with optimizer.averaged():
            torch.testing.assert_close(weights(ours), weights(theirs), rtol=0, atol=1e-12)
            assert not torch.equal(weights(ours), own)
        assert torch.equal(weights(ours), own)
    assert optimizer.session.status()["version"] == 6


def test_the_ema_is_torchs_and_nothing_stores_it_by_mistake(client, name):
    model = new_model()
    optimizer = remote(torch.optim.Adam(model.parameters(), 0.1), name, client=client, ema={"decay": 0.8})
    theirs = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.8))
    for _ in range(4):
        train(model, optimizer, 1)
        theirs.update_parameters(model)
    saved = optimizer.state_dict()
    own = weights(model)
    with pytest.raises(ZeroDivisionError), optimizer.averaged():
        torch.testing.assert_close(weights(model), weights(theirs), rtol=0, atol=1e-14)
        for write in (
            optimizer.step,
            optimizer.push,
            optimizer.pull,
            optimizer.mark,
            lambda: optimizer.load_state_dict(saved),
        ):
            with pytest.raises(gradwire.Invalid, match="holds the averaged weights"):
                write()
        raise ZeroDivisionError
    assert torch.equal(weights(model), own)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rule", ["adopt", "prodigy", "schedule_free_sgd", "soap"])
def test_a_state_dict_or_a_resumed_session_goes_on_with_the_same_bits(client, name, rule, dtype):
    def start(session, **options):
        model = new_model(dtype)
        optimizer = ServerRule(groups(model), rule, lr=0.1)
        return model, remote(optimizer, f"{name}-{session}", model=model, client=client, ema=0.5, **options)

    def end(model, optimizer):
        train(model, optimizer, 3)
        with optimizer.averaged():
            average = weights(model).tolist()
        return weights(model).tolist(), average

    model, optimizer = start("unbroken")
    train(model, optimizer, 3)
    file = io.BytesIO()
    torch.save([model.state_dict(), optimizer.state_dict()], file)
    optimizer.session.fork(f"{name}-resumed")
    expected = end(model, optimizer)
    assert end(*start("resumed", if_exists="resume")) == expected
    model, optimizer = start("loaded")
    for target, saved in zip((model, optimizer), torch.load(io.BytesIO(file.getvalue())), strict=True):
        target.load_state_dict(saved)
    assert end(model, optimizer) == expected


@pytest.mark.parametrize(
    ("rule", "settings", "says"),
    [
        ("soup", {}, "no rule 'soup'; it has .*soap"),
        ("soap", {"preset": "optax"}, "no preset 'optax'"),
        ("soap", {"beats": (0.9, 0.9)}, "did you mean 'betas'"),
    ],
)
def test_what_the_server_lacks_is_refused(client, name, rule, settings, says):
    with pytest.raises(gradwire.Invalid, match=says):
        remote(ServerRule(new_model().parameters(), rule, **settings), name, client=client)
    with pytest.raises(gradwire.NotFound):
        client.session(name).status()


def test_it_takes_no_local_step_and_no_other_rules_state(client, name):
    model = new_model()
    optimizer = remote(ServerRule(model.parameters(), "lion", cautious=True), name, client=client)
    with pytest.raises(gradwire.Invalid, match="runs only in the service"):
        copy.deepcopy(optimizer).step()
    with pytest.raises(gradwire.Invalid, match="not of this ServerRule's lion"):
        optimizer.load_state_dict(torch.optim.Adam(model.parameters()).state_dict())
