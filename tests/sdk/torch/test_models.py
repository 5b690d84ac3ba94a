import numpy as np
import pytest
import torch
from torch import nn

import gradwire
from gradwire.torch import buffers_of, load, tensors_of


class Tied(nn.Module):
    def __init__(self, seed, dtype=torch.float32):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding, self.norm = nn.Embedding(5, 3), nn.BatchNorm1d(3)
        self.head = nn.Linear(3, 5, bias=False)
        self.head.weight = self.embedding.weight
        self.register_buffer("codebook[0]", torch.randn(2))
        self.register_buffer("mask", torch.rand(4) > 0.5)
        self.register_buffer("cache", torch.randn(2), persistent=False)
        self.norm(torch.randn(8, 3))
        self.to(dtype)
        self.phase = nn.Parameter(torch.randn(2, dtype=torch.complex64))


def assert_same(model, expected):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_a_model_goes_through_a_session_whole(client, name, dtype):
    sent, received = Tied(0, dtype), Tied(1, dtype)
    session = client.create(
        name, optimizer={"name": "sgd"}, parameters=tensors_of(sent), buffers=buffers_of(sent)
    )
    load(received, session.parameters())

    assert_same(received, sent)
    assert received.head.weight is received.embedding.weight
    tensors = session.status()["tensors"]
    assert {n for n, t in tensors.items() if not t["buffer"]} == dict(sent.named_parameters()).keys()
    assert {n for n, t in tensors.items() if t["buffer"]} == dict(sent.named_buffers()).keys() - {"cache"}


def test_training_does_not_change_tensors_taken_before():
    model = Tied(0)
    before = tensors_of(model)
    model.norm.bias.data += 1
    np.testing.assert_array_equal(tensors_of(model)["norm.bias"] - before["norm.bias"], [1, 1, 1])


def test_a_tied_weight_loads_under_either_name():
    model = Tied(0)
    load(model, {"head.weight": np.ones((5, 3))}, strict=False)
    assert torch.equal(model.embedding.weight, torch.ones(5, 3))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"norm.bias": None}, "'norm.bias' is not given"),
        ({"norm.bias": np.ones(1)}, r"'norm.bias' has shape \[1\], and \[3\]"),
        ({"extra": np.ones(1)}, "no tensor 'extra'"),
        ({"head.weight": np.ones((5, 3))}, "are tied"),
    ],
)
def test_a_refused_load_changes_nothing(change, message):
    model = Tied(0)
    given = {name: value for name, value in (tensors_of(Tied(1)) | change).items() if value is not None}
    with pytest.raises(gradwire.Invalid, match=message):
        load(model, given)
    assert_same(model, Tied(0))
