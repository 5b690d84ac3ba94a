from functools import partial

import pytest
import torch
from torch import nn, optim

from gradwire.torch import load, remote, tensors_of
from tests.support.twins import assert_follows, held, parameters

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU and a CUDA build of torch"),
]


@pytest.mark.parametrize("kind", [optim.AdamW, optim.SparseAdam])
def test_cuda_parameters_follow_torch(twins, kind):
    pair = twins(partial(kind, lr=0.1), device="cuda")
    pair.train(2)
    for optimizer in pair:
        held(optimizer)[0].data.clamp_(-0.3, 0.3)
    pair.remote.load_state_dict(pair.local.state_dict())
    pair.train(3)
    pair.check()
    assert pair.remote.state[held(pair.remote)[0]]["exp_avg"].is_cuda


def test_bfloat16_is_the_rounded_float32_run(client, name):
    narrow = parameters(dtype=torch.bfloat16, device="cuda")
    wide = [nn.Parameter(parameter.data.float()) for parameter in narrow]
    for optimizer in (remote(optim.SGD(narrow, lr=2**-10), name, client=client), optim.SGD(wide, lr=2**-10)):
        for parameter in held(optimizer):
            parameter.grad = torch.ones_like(parameter)
        for _ in range(20):
            optimizer.step()
    torch.testing.assert_close(narrow, [parameter.bfloat16() for parameter in wide], rtol=0, atol=0)


def test_mixed_precision_with_a_fused_optimizer_and_channels_last(client, name):
    optimizers = []
    for wrap in (lambda local: local, partial(remote, name=name, client=client)):
        torch.manual_seed(0)
        model = nn.Conv2d(3, 4, 3).to("cuda", memory_format=torch.channels_last)
        optimizer = wrap(optim.SGD(model.parameters(), lr=0.01, momentum=0.9, fused=True))
        scaler = torch.amp.GradScaler(init_scale=256)
        for factor in (1, 1, torch.inf, 1):
            optimizer.zero_grad()
            with torch.autocast("cuda"):
                loss = model(torch.randn(2, 3, 8, 8, device="cuda")).float().square().mean()
            scaler.scale(factor * loss).backward()
            scaler.step(optimizer)
            scaler.update()
        optimizers.append(optimizer)
    assert_follows(*optimizers, tolerance=1e-4)
    assert optimizer.steps == 3


def test_a_loaded_model_stays_on_the_gpu():
    sent, received = (nn.Linear(2, 2, device="cuda") for _ in range(2))
    load(received, tensors_of(sent))
    torch.testing.assert_close(received.state_dict(), sent.state_dict(), rtol=0, atol=0)
