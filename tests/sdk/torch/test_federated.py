"""`gradwire.torch.federated`."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import gradwire
import gradwire.torch

OUTER = {"lr": 0.7, "momentum": 0.9, "nesterov": True}


def build(seed):
    torch.manual_seed(seed)
    layers = torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Tanh(), torch.nn.Linear(4, 1)
    model = torch.nn.Sequential(*layers).double()
    model[0].bias.requires_grad = False
    return model


def local_steps(model, optimizer, data, count):
    for _ in range(count):
        optimizer.zero_grad()
        (model(data) - data[:, :1]).square().mean().backward()
        optimizer.step()


def diloco_in_one_process(start, shards, weights):
    shared = copy.deepcopy(start)
    outer = torch.optim.SGD(shared.parameters(), **OUTER)
    models = [copy.deepcopy(start) for _ in shards]
    inner = [torch.optim.AdamW(model.parameters(), 0.01) for model in models]

    def mean(name):
        return sum(w * model.state_dict()[name] for w, model in zip(weights, models, strict=True)) / sum(
            weights
        )

    for _ in range(3):
        for model, optimizer, shard in zip(models, inner, shards, strict=True):
            model.load_state_dict(shared.state_dict())
            local_steps(model, optimizer, shard, 4)
        for name, parameter in shared.named_parameters():
            parameter.grad = parameter.detach() - mean(name) if parameter.requires_grad else None
        outer.step()
        for name, buffer in shared.named_buffers():
            buffer.copy_(mean(name))
    return shared


@pytest.mark.parametrize("secure", [False, True])
def test_it_is_diloco(client, name, secure):
    models = [build(0) for _ in range(3)]
    shards = torch.randn(3, 16, 4, dtype=torch.float64)
    expected = diloco_in_one_process(models[0], shards, [1, 2, 5])

    def train(model, shard, weight):
        optimizer = gradwire.torch.federated(
            torch.optim.AdamW(model.parameters(), 0.01),
            name,
            model=model,
            every=4,
            name=weight,
            weight=weight,
            client=client,
            until_version=3,
            timeout_s=60,
            optimizer={"name": "sgd", **OUTER},
            federation={"quorum": 3, "secure": secure},
        )
        while optimizer.site.round:
            local_steps(model, optimizer, shard, 1)
        with pytest.raises(gradwire.Conflict, match="are over"):
            optimizer.step()

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(train, models, shards, [1, 2, 5]))
    for model in models:
        torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=1e-7)


def test_a_token_joins_and_takes_the_session_s_model(client, server, name):
    start = build(0)
    settings = {"federation": {"quorum": 1, "config": {"epochs": 2}}}
    session = client.create(name, parameters=start.state_dict(), frozen=["0.bias"], **settings)
    model = build(1)
    with server.client(api_key=session.create_token("a")["token"]) as own:
        local = torch.optim.SGD(model.parameters(), 0.1)
        optimizer = gradwire.torch.federated(local, name, model=model, every=1, client=own, **settings)
        torch.testing.assert_close(model.state_dict(), start.state_dict())
        assert optimizer.site.round.config == {"epochs": 2}
        optimizer.site.metrics = {"loss": 3}
        local_steps(model, optimizer, torch.randn(8, 4, dtype=torch.float64), 1)
    record = session.history()[-1]
    assert (record["participants"], record["metrics"]) == (["a"], {"loss": 3})


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"every": 0}, gradwire.Invalid, "every"),
        ({"optimizer": "adam"}, gradwire.Invalid, "federation"),
        ({}, gradwire.NotFound, "no session"),
    ],
)
def test_wrong_arguments_are_named(client, name, options, error, message):
    model = build(0)
    with pytest.raises(error, match=message):
        gradwire.torch.federated(
            torch.optim.SGD(model.parameters()),
            name,
            **{"model": model, "every": 1, "client": client, **options},
        )
