"""A metric that is not finite is stored as null, and costs nothing else."""

import json

import numpy as np
import pytest

from tests.support.wire import BINARY


@pytest.fixture
def session(client, name):
    schedule = {"name": "plateau", "patience": 1, "rate": 0.5}
    return client.create(name, optimizer={"name": "sgd", "lr": 1}, parameters={"w": [0]}, schedule=schedule)


@pytest.mark.parametrize("text", ["NaN", "Infinity", "-Infinity", "1e999", '"NaN"', '"NA"', '["Inf"]'])
@pytest.mark.parametrize("binary", [False, True])
def test_each_language_s_spelling_is_null(session, http, text, binary):
    fields = f'"metrics": {{"loss": 0.5, "auc": {text}}}'
    request = {"content": f'{{"gradients": {{"w": [1]}}, {fields}}}'}
    if binary:
        tensor = {"dtype": "F64", "shape": [1], "data_offsets": [0, 8]}
        header = json.dumps({"__metadata__": {"gradwire": f"{{{fields}}}"}, "w": tensor}).encode()
        request = {
            "content": len(header).to_bytes(8, "little") + header + np.ones(1).tobytes(),
            "headers": BINARY,
        }
    http.post(f"/v1/sessions/{session.name}/step", **request).raise_for_status()
    assert session.parameters()["w"] == [-1]
    assert session.history()[-1]["metrics"] == {"loss": 0.5, "auc": None}


def test_a_plateau_counts_it_as_no_improvement(session):
    session.step({"w": [0]}, metrics={"loss": 1})
    session.step({"w": [0]}, metrics={"loss": np.float32("nan")})
    session.report({"loss": -np.inf})
    assert session.step({"w": [0]}).info["lr"] == 0.5


def test_a_round_averages_the_finite_ones(client, name):
    session = client.create(name, parameters={"w": [0]}, federation={"quorum": 2})
    for site, loss in (("a", np.nan), ("b", 3)):
        session.submit(deltas={"w": [1]}, client=site, base_version=0, metrics={"loss": loss, "auc": np.inf})
    assert session.history()[-1]["metrics"] == {"loss": 3, "auc": None}
