"""A refusal is an RFC 9457 problem that names its cause, and changes nothing."""

import numpy as np
import pytest

import gradwire

SETTINGS = {
    "optimizer": {"name": "adam", "lr": 0.1},
    "schedule": {"name": "exponential", "rate": 0.5, "every": 1},
    "dtype": "float32",
    "parameters": {"a": [1], "w": [[1, 2, 3], [4, 5, 6]], "bn.running_var": [1]},
}
OK = "[[1,1,1],[1,1,1]]"


@pytest.mark.parametrize(
    ("body", "code", "words"),
    [
        ('{"gradients": {"a": [1], "w": [[1,1,1],[1,1,NaN]]}}', "not_finite", ["'w'", "NaN"]),
        ('{"gradients": {"a": [1], "w": [[1,1,1],[1,1,-Infinity]]}}', "not_finite", ["'w'"]),
        ('{"gradients": {"a": [1], "w": [[1,1,1],[1,1,1e39]]}}', "not_finite", ["'w'", "float32"]),
        ('{"gradients": {"a": [1], "w": [[1,1,1],[1,1,1e30]]}}', "not_finite", ["'w'", "overflow"]),
        ('{"gradients": {"a": [1e30]}, "parameters": {"w": ' + OK + "}}", "not_finite", ["'a'"]),
        ('{"gradients": {"a": [1]}, "parameters": {"a": [1e39]}}', "not_finite", ["parameters 'a'"]),
        ('{"gradients": {"a": [1], "w": [1,1,1]}}', "invalid", ["'w'", "[3]", "[2, 3]"]),
        ('{"gradients": {"w": [[1,1],[1,1],[1,1]]}}', "invalid", ["transposed"]),
        ('{"gradients": {"a": [1], "W": ' + OK + "}}", "invalid", ["'W'", "did you mean 'w'"]),
        ('{"gradients": {"bn.running_var": [1]}}', "invalid", ["running_var", "buffer"]),
        ('{"gradients": {}}', "invalid", ["gradients"]),
        ('{"gradient": {"a": [1]}}', "invalid", ["did you mean 'gradients'"]),
        ('{"gradients": {"a": [1]}, "optimizer": {"lr": -1}}', "invalid", ["lr"]),
        ('{"gradients": {"a": [1]}, "optimizer": {"name": "sgd"}}', "invalid", ["fork"]),
        ('{"gradients": {"a": [1]}, "groups": [{"match": ["x*"]}]}', "invalid", ["'x*'", "matches no"]),
        ('{"gradients": {"w": [[1,1,1]]}, "rows": {"w": [2]}}', "invalid", ["rows 'w'", "0 to 1"]),
        ('{"gradients": {"w": [[1,1,1]]}, "rows": {"w": [0.5]}}', "invalid", ["rows 'w'"]),
        ('{"gradients": {"a": [1]}, "optimizer": {"lr": NaN}}', "invalid", ["optimizer.lr"]),
        ('{"gradients": {"a": [1]}, "base_version": 0}', "stale", ["version 1"]),
        ('{"gradients": {"a": [1]}', "unreadable", ["JSON"]),
    ],
)
def test_a_refused_step_changes_nothing(http, name, body, code, words):
    url = f"/v1/sessions/{name}"
    http.put(url, json=SETTINGS).raise_for_status()
    http.post(f"{url}/step", json={"gradients": {"a": [1]}}).raise_for_status()
    before = http.get(f"{url}/checkpoint").content, http.get(f"{url}/history").json()

    refused = http.post(f"{url}/step", content=body)

    problem = refused.json()
    assert refused.headers["Content-Type"] == "application/problem+json"
    assert refused.status_code == problem["status"] == {"stale": 409, "unreadable": 400}.get(code, 422)
    assert problem["code"] == code
    assert {"type", "title"} < problem.keys()
    assert [word for word in words if word not in problem["detail"]] == [], problem["detail"]
    assert (http.get(f"{url}/checkpoint").content, http.get(f"{url}/history").json()) == before


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({}, ["optimizer.name"]),
        ({"optimizer": {"name": "rmsprob"}}, ["did you mean 'rmsprop'"]),
        ({"optimizer": {"name": "adam", "lrr": 1}}, ["did you mean 'lr'"]),
        ({"optimizer": {"name": "adam"}, "clip": {"globalnorm": 1}}, ["clip", "'global_norm'"]),
        ({"optimizer": {"name": "adam"}, "params": {"w": [1]}}, ["did you mean 'parameters'"]),
        ({**SETTINGS, "groups": [{"match": ["*.bias"]}]}, ["groups.0.match", "'*.bias'"]),
        ({**SETTINGS, "parameters": {"@w": [1]}}, ["'@w'"]),
    ],
)
def test_refused_settings_create_nothing(http, name, settings, words):
    refused = http.put(f"/v1/sessions/{name}", json=settings)
    assert refused.status_code == 422
    assert [word for word in words if word not in refused.json()["detail"]] == [], refused.text
    assert http.get(f"/v1/sessions/{name}").status_code == 404


def test_a_refused_write_does_not_use_up_its_key(client, name):
    session = client.create(name, optimizer={"name": "sgd", "lr": 1}, parameters={"w": np.zeros(100_000)})
    gradient = np.ones(100_000)
    gradient[77_777] = np.inf
    with pytest.raises(gradwire.NotFinite, match=r"'w' holds inf at index \[77777\]"):
        session.step({"w": gradient}, key="k")
    assert (session.step({"w": np.ones(100_000)}, key="k")["w"] == -1).all()


def test_unknown_routes_and_methods_are_problems_too(http):
    assert http.get("/v1/session").json()["code"] == "not_found"
    wrong = http.post("/v1/sessions/x")
    assert (wrong.json()["code"], wrong.headers["Allow"]) == ("method_not_allowed", "DELETE, GET, PATCH, PUT")
