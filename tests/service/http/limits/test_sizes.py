"""Past a limit on size, the refusal names it and comes before the memory is taken."""

import dataclasses
import json
import re
import typing

import numpy as np
import pytest
from safetensors.numpy import save

from gradwire_service.config import Config
from gradwire_service.limits import Limits
from gradwire_workers.contract import TensorLimits
from tests.support.paths import ROOT
from tests.support.processes import Server
from tests.support.wire import BINARY, Wire, head


@pytest.mark.parametrize(
    ("suffix", "length", "headers", "flag"),
    [
        ("/step", (48 << 20) + 1, BINARY, "--max-body"),
        ("/step", 10**18, BINARY, "--max-body"),
        ("/step", (24 << 20) + 1, {}, "--max-json"),
        ("/fork", (64 << 10) + 1, BINARY, "--max-fields"),
        ("/tokens", (64 << 10) + 1, {}, "--max-fields"),
    ],
)
def test_a_long_body_is_refused_on_its_headers(small, url, suffix, length, headers, flag):
    with Wire(small, head("POST", url + suffix, length, headers)) as wire:
        status, problem = wire.answer()
    assert status == 413 and flag in problem["detail"]


def test_a_body_at_the_limit_is_read(http, url):
    assert http.post(f"{url}/history", content=b'{"metrics": {"a": 1}}'.ljust(64 << 10)).status_code == 200


def test_a_chunked_body_larger_than_memory_is_refused(http, url):
    refused = http.post(f"{url}/step", content=(bytes(1 << 20) for _ in range(600)), headers=BINARY)
    assert refused.status_code == 413 and "--max-body" in refused.text


@pytest.mark.parametrize(
    ("body", "words"),
    [
        pytest.param(b'{"gradients": {"w": [%s0]}}' % (b"0," * 10**7), "--max-in-flight", id="dense"),
        pytest.param(b'{"metrics": [%s0]}' % (b"[]," * 10**6), "--max-fields", id="many lists"),
        pytest.param(b'{"dtype": "%s"}' % (b"x" * 10**7), "--max-fields", id="long text"),
        pytest.param(
            b'{"gradient": {"w": [%s0]}}' % (b"0," * 10**6), "'gradient' is not a field of", id="typo"
        ),
        pytest.param(
            json.dumps({"gradients": dict.fromkeys(range(10**5), 0)}), "--max-tensors", id="tensors"
        ),
        pytest.param(b'{"gradients": {"w": %s}}' % (b"[" * 10**7), "without a comma", id="deep"),
        pytest.param(
            b'{"gradients": {"w": %s}}' % (b"[0," * 10**6), "nested more than", id="deep with commas"
        ),
        pytest.param(b'{"metrics": %s}' % (b"[" * 10**7), "nested more than", id="deep field"),
        pytest.param(b'{"gradients": {"w": {"shape": [1e6, 1e6], "data": [1]}}}', "not fit", id="shape"),
        pytest.param(b'{"gradients": {"w": %s}}' % (b"9" * 10**5), "too large", id="digits"),
    ],
)
def test_json_that_would_take_more_memory_than_its_size(http, url, body, words):
    refused = http.post(f"{url}/step", content=body)
    assert 400 <= refused.status_code < 500 and words in refused.json()["detail"]
    assert len(refused.content) < 1000


@pytest.mark.parametrize(
    ("within", "past", "limit"),
    [
        ({"w" * 50: np.zeros(1)}, {"w" * 51: np.zeros(1)}, "50"),
        ({"w": np.zeros((1,) * 4)}, {"w": np.zeros((1,) * 5)}, "4"),
        (*({f"w{i}": np.zeros(1) for i in range(count)} for count in (200, 201)), "200"),
        ({"w": np.zeros(1)}, {"w" * 2**20: np.zeros(1)}, str(2**20)),
    ],
    ids=["name", "rank", "tensors", "header"],
)
def test_limits_on_tensors(http, name, within, past, limit):
    url = f"/v1/sessions/{name}"
    http.put(url, json={"optimizer": {"name": "sgd"}}).raise_for_status()
    refused = http.put(f"{url}/parameters", content=save(past), headers=BINARY)
    assert refused.status_code == 413 and f" {limit} " in refused.json()["detail"]
    assert http.put(f"{url}/parameters", content=save(within), headers=BINARY).json()["version"] == 0


def test_a_checkpoint_goes_back_in_though_its_header_is_longer(tmp_path):
    model = {f"layers.{i}.weight": np.ones(1) for i in range(100)}
    with Server(tmp_path, "--device", "numpy", "--max-header", "10KB") as server, server.client() as client:
        session = client.create("a", optimizer={"name": "adam"}, parameters=model)
        session.step(model)
        checkpoint = session.checkpoint()
        assert int.from_bytes(checkpoint[:8].tobytes(), "little") > 20_000
        assert client.restore("b", checkpoint).status()["step"] == session.fork("c").status()["step"] == 1


def test_an_empty_tensor_with_a_long_axis_stays_small_as_json(http, url):
    hollow = save({"e": np.zeros((10**10, 0))})
    http.put(f"{url}/parameters?add=true", content=hollow, headers=BINARY).raise_for_status()
    assert http.get(f"{url}/parameters").json()["parameters"]["e"] == {"shape": [10**10, 0], "data": []}


@pytest.mark.parametrize(
    "start",
    [
        pytest.param(head("GET", "/healthz", headers={"X": "x" * 70_000}), id="whole"),
        pytest.param(b"GET /healthz HTTP/1.1\r\nX: " + b"x" * 70_000, id="header"),
        pytest.param(b"GET /" + b"x" * 70_000, id="address"),
    ],
)
def test_long_headers(small, start):
    with Wire(small, start) as wire:
        status, problem = wire.answer()
    assert status == 413 and "65536" in problem["detail"]


def test_the_table_in_the_docs_has_every_flag():
    table = (ROOT / "docs" / "security.md").read_text()
    hints = typing.get_type_hints(Limits, include_extras=True)
    flags = {hints[field.name].__metadata__[0].default for field in dataclasses.fields(Limits)}
    assert set(re.findall(r"\| `(--m[a-z-]+)` \|", table)) == flags


def test_the_flags_have_the_defaults_of_the_workers():
    assert Config().tensor_limits == TensorLimits()
