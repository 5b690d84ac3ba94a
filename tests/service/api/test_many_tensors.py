"""Many small tensors are stepped as one array. That changes no bit, and no error."""

import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16

import gradwire
from gradwire import codec
from gradwire.dtypes import BY_CODE

SHAPES = [(3, 5), (), (0, 2), (37,), (9000,), (2, 1, 4), (1,), (130,), (7,), (4, 4), (8193,), (2,)]
ADAM = {"name": "adam", "lr": 0.1}


def model(seed, dtype=np.float32):
    random = np.random.default_rng(seed)
    return {f"t{i}": np.asarray(random.normal(size=shape)).astype(dtype) for i, shape in enumerate(SHAPES)}


def bits(tensors):
    return {name: (tensor.dtype, tensor.shape, tensor.tobytes()) for name, tensor in tensors.items()}


def test_they_follow_torch(client, name):
    session = client.create(name, optimizer=ADAM, parameters=model(0, float), clip={"global_norm": 2})
    tensors = {key: torch.tensor(value) for key, value in model(0, float).items()}
    optimizer = torch.optim.Adam(tensors.values(), lr=0.1)
    for seed in range(1, 6):
        gradients = model(seed, float)
        for key, tensor in tensors.items():
            tensor.grad = torch.tensor(gradients[key])
        norm = torch.nn.utils.clip_grad_norm_(tensors.values(), 2)
        optimizer.step()
        reply = session.step(gradients)
        assert reply.info["gradient_norm"] == pytest.approx(norm.item(), rel=1e-12)
    for key, tensor in tensors.items():
        np.testing.assert_allclose(reply[key], tensor.numpy(), atol=1e-6, strict=True)


@pytest.mark.parametrize(
    ("settings", "dtype"),
    [
        ({}, np.float32),
        ({}, bfloat16),
        ({"ema": {"decay": 0.5}, "clip": {"value": 1, "global_norm": 3}}, np.float32),
        ({"clip": {"norm": 2}}, np.float64),
        ({"noise": {}}, np.float32),
        ({"groups": [{"match": ["t1*"], "optimizer": {"lr": 1}}]}, np.float32),
        ({"optimizer": {"name": "lamb"}}, np.float32),
        ({"optimizer": {"name": "schedule_free_adamw"}}, np.float32),
    ],
)
def test_they_have_the_bits_of_tensors_that_go_one_by_one(client, name, settings, dtype):
    settings = {"optimizer": ADAM, "keep": {"last": 20}} | settings
    joined, apart = (client.create(name + end, parameters=model(0, dtype), **settings) for end in "ab")

    def step(seed, order=list):
        gradients = dict(order(model(seed, dtype).items()))
        reply = joined.step(gradients)
        # Gradients of two dtypes do not lie in one array.
        expected = apart.step(gradients | {"t2": np.zeros((0, 2), np.float16)})
        assert bits(reply) == bits(expected) and list(reply) == list(gradients)
        assert reply.info["gradient_norm"] == expected.info["gradient_norm"]

    changes = [
        lambda session: session.set_parameters({"t3": np.ones(37, dtype)}),
        lambda session: session.rewind(2),
        lambda session: session.configure(ema={"decay": 0.9}),
        lambda session: session.step({"t0": np.ones((3, 5), dtype)}),
    ]
    for seed, change in enumerate(changes):
        for order in (list, list, list, reversed, reversed):
            step(seed + 1, order)
        change(joined)
        change(apart)
    step(9)
    assert bits(joined.parameters(averaged=True)) == bits(apart.parameters(averaged=True))


@pytest.mark.filterwarnings("ignore:the matrix subclass")
@pytest.mark.parametrize("subclass", [np.matrix, np.ma.array])
def test_they_may_be_subclasses_of_arrays(client, name, subclass):
    tensors = {f"t{i}": subclass(np.arange(6.0).reshape(2, 3) + i).T for i in range(9)}
    session = client.create(name, optimizer={"name": "sgd", "lr": 2}, parameters=tensors)
    assert bits(session.step(tensors)) == bits({key: 0 - np.asarray(t) for key, t in tensors.items()})


@pytest.mark.parametrize("dtype", [*BY_CODE.values(), np.dtype(">f4")], ids=str)
@pytest.mark.parametrize("shapes", [[(3, 2), (0, 2), (4,)] * 3, [(0,)] * 8], ids=["mixed", "empty"])
def test_they_are_encoded_as_if_one_by_one(dtype, shapes):
    tensors = {f"t{i}": np.arange(np.prod(s)).astype(dtype).reshape(s).T for i, s in enumerate(shapes)}
    pieces = codec.encode({}, tensors)
    little_endian = {key: t.astype("<f4") if dtype.byteorder == ">" else t for key, t in tensors.items()}
    assert len(pieces) == 2
    assert b"".join(pieces) == codec.pack({}, little_endian).tobytes()


def test_a_refusal_names_the_tensor_and_changes_nothing(client, name):
    session = client.create(name, optimizer=ADAM, parameters=model(0))
    for seed in (1, 2, 3):
        before = session.step(model(seed))
    for key, value, reason in [
        ("t3", np.nan, "'t3' holds nan at index"),
        ("t3", 1e30, "overflow tensor 't3'"),
    ]:
        gradients = model(4)
        gradients[key][0] = value
        with pytest.raises(gradwire.NotFinite, match=reason):
            session.step(gradients)
        assert bits(session.parameters()) == bits(before)
    session.step(model(4))
    session.configure(frozen=["t3"])
    with pytest.raises(gradwire.Invalid, match="'t3': that tensor is frozen"):
        session.step(model(5))
