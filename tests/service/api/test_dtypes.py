"""Narrow floats, and buffers."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import gradwire

FLOATS = [np.float64, np.float32, np.float16, bfloat16]


@pytest.mark.parametrize("gradient_dtype", FLOATS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_parameters_come_back_in_their_own_dtype(client, name, dtype, gradient_dtype):
    session = client.create(
        name, optimizer={"name": "sgd", "lr": 0.5}, parameters={"w": np.array([1, -2], dtype)}
    )
    stepped = session.step({"w": np.array([1, 3], gradient_dtype)})["w"]
    assert (stepped.dtype, stepped.tolist()) == (dtype, [0.5, -3.5])
    narrow = session.parameters(dtype="bfloat16")["w"]
    assert (narrow.dtype, narrow.tolist()) == (bfloat16, [0.5, -3.5])


def test_a_zero_gradient_leaves_float16_weights_alone(client, name):
    weights = np.array([1, -2, 0.5], np.float16)
    session = client.create(name, optimizer={"name": "adam"}, parameters={"w": weights})
    assert session.step({"w": np.zeros(3, np.float16)})["w"].tolist() == weights.tolist()


@pytest.mark.parametrize("echo", [False, True])
@pytest.mark.parametrize(
    ("dtype", "reply"), [(bfloat16, None), (np.float32, "bfloat16"), (np.float64, "bfloat16")]
)
def test_updates_below_bfloat16s_precision_add_up(client, name, echo, dtype, reply):
    session = client.create(
        name, optimizer={"name": "sgd", "lr": 2**-10}, parameters={"w": np.ones(2, dtype)}
    )
    held = session.parameters(dtype=reply)
    for _ in range(32):
        held = session.step({"w": np.ones(2, bfloat16)}, parameters=held if echo else None, dtype=reply)
    assert held["w"].tolist() == [1 - 32 * 2**-10] * 2


def test_only_the_edited_elements_of_an_echo_replace_the_master(client, name):
    session = client.create(
        name, optimizer={"name": "sgd", "lr": 2**-10}, parameters={"w": np.ones(2, bfloat16)}
    )
    session.step({"w": np.ones(2)})
    session.step({"w": np.ones(2)}, parameters={"w": np.array([1, 2], bfloat16)})
    assert session.parameters(dtype="float32")["w"].tolist() == [1 - 2 * 2**-10, 2 - 2**-10]


def test_a_json_client_that_echoes_bfloat16_still_learns(http, name):
    url = f"/v1/sessions/{name}"
    held = {"w": [0.30078125]}
    http.put(url, json={"optimizer": {"name": "sgd", "lr": 2**-12}, "parameters": held, "dtype": "bfloat16"})
    for _ in range(16):
        held = http.post(f"{url}/step", json={"gradients": {"w": [1]}, "parameters": held}).json()[
            "parameters"
        ]
    assert held == {"w": [0.30078125 - 2**-8]}


def test_nothing_leaves_float16s_range(client, name):
    parameters = {"half": np.array([65000], np.float16), "wide": np.array([1e5], np.float32)}
    session = client.create(name, optimizer={"name": "sgd", "lr": 1}, parameters=parameters)
    with pytest.raises(gradwire.NotFinite, match="'half'"):
        session.step({"half": [-1000]}, minimal=True)
    with pytest.raises(gradwire.NotFinite, match="'half'"):
        session.set_parameters({"half": [1e5]})
    with pytest.raises(gradwire.NotFinite, match=r"'wide'.*float16"):
        session.step({"wide": [1]}, dtype="float16")
    assert (session.parameters().version, session.parameters()["wide"]) == (0, [1e5])


def test_buffers_are_stored_exactly_and_never_optimized(client, name):
    buffers = {
        "count": np.array(2**62 + 1),
        "mask": np.array([True, False]),
        "bn.running_mean": np.ones(2, np.float32),
        "dense/moving_variance": np.ones(1, np.float16),
        "batch_stats/BatchNorm_0/var": np.ones(1),
    }
    session = client.create(name, optimizer={"name": "adamw"}, parameters={"w": [1], **buffers})
    for buffer, value in buffers.items():
        with pytest.raises(gradwire.Invalid, match="is a buffer"):
            session.step({buffer: np.ones(value.shape)})
    assert list(session.step({"w": [1]}, parameters={"bn.running_mean": [2, 3]})) == ["w"]
    stored = session.parameters()
    for buffer, value in (buffers | {"bn.running_mean": np.array([2, 3], np.float32)}).items():
        np.testing.assert_array_equal(stored[buffer], value, strict=True)
    with pytest.raises(gradwire.Invalid, match=r"'count' holds 1\.5"):
        session.set_parameters({"count": 1.5})


@pytest.mark.parametrize("defaults", [True, False])
def test_the_buffers_setting_adds_to_the_default_ones(client, name, defaults):
    usual = ["bn.running_var", "sequential/normalization/variance", "normalization_1/mean:0"]
    trained = ["layer_normalization/gamma", "posterior/mean"]
    parameters = {tensor: [0] for tensor in [*usual, *trained, "table.w"]}
    session = client.create(
        name, optimizer={"name": "sgd"}, parameters=parameters, buffers=["table.*"], default_buffers=defaults
    )
    buffers = [tensor for tensor, info in session.status()["tensors"].items() if info["buffer"]]
    assert buffers == [*(usual if defaults else ()), "table.w"]
