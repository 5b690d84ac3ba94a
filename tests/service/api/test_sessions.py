"""A session's life over plain HTTP."""

from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import numpy as np
import pytest
import safetensors.numpy

import gradwire

SGD = {"optimizer": {"name": "sgd", "lr": 1}}
BINARY = "application/vnd.safetensors"


@pytest.fixture
def url(name):
    return f"/v1/sessions/{name}"


def step(http, url, gradient, **fields):
    return http.post(f"{url}/step", json={"gradients": {"w": gradient}, **fields})


def test_a_session_is_created_stepped_described_and_deleted(http, url):
    created = http.put(url, json={"optimizer": {"name": "Adam", "lr": 0.1}, "parameters": {"w": [1, 2]}})
    assert created.status_code == 201
    reply = step(http, url, [0.5, -1]).json()
    # Adam's first step is the rate times the gradient's sign.
    assert reply.pop("parameters") == {"w": pytest.approx([0.9, 2.1])}
    assert reply == {"version": 1, "step": 1, "lr": 0.1, "gradient_norm": pytest.approx(1.25**0.5)}
    status = http.get(url).json()
    assert (status["version"], status["step"]) == (1, 1)
    assert status["settings"]["optimizer"]["betas"] == [0.9, 0.999]
    assert status["tensors"] == {
        "w": {"dtype": "float64", "shape": [2], "buffer": False, "frozen": False, "group": None}
    }
    assert http.delete(url).status_code == 204
    assert [http.get(url).status_code, http.delete(url).status_code, step(http, url, [1, 1]).status_code] == [
        404
    ] * 3


def test_the_first_parameters_are_version_0_by_any_route(http, url):
    for suffix in ("a", "b"):
        http.put(url + suffix, json=SGD)
    assert http.get(f"{url}a/parameters").status_code == 409
    assert http.put(f"{url}a/parameters", json={"parameters": {"w": [5]}}).json()["version"] == 0
    assert http.put(f"{url}a/parameters", json={"parameters": {"w": [6]}}).json() == {"version": 1, "step": 0}
    reply = step(http, f"{url}b", [1], parameters={"w": [5]}).json()
    assert (reply["version"], reply["parameters"]) == (1, {"w": [4]})


def test_a_taken_name_is_refused_kept_or_replaced(http, url):
    body = {**SGD, "parameters": {"w": [0]}}
    http.put(url, json=body)
    step(http, url, [1])
    http.patch(url, json={"optimizer": {"lr": 3}})
    refused = http.put(url, json=body)
    assert (refused.status_code, refused.json()["code"]) == (409, "already_exists")
    kept = http.put(f"{url}?if_exists=keep", json=body)
    assert (kept.status_code, kept.json()["version"], kept.json()["settings"]["optimizer"]["lr"]) == (
        200,
        1,
        3,
    )
    for other, word in [
        ({"optimizer": {"name": "adam"}}, "optimizer"),
        ({"parameters": {"w": [0, 0]}}, "'w'"),
    ]:
        differing = http.put(f"{url}?if_exists=keep", json=body | other)
        assert (differing.status_code, word in differing.json()["detail"]) == (409, True)
    assert (
        http.put(f"{url}?if_exists=replace", json={**SGD, "parameters": {"w": [np.pi] * 2}}).status_code
        == 201
    )
    assert http.get(f"{url}/parameters").json() == {"version": 0, "step": 0, "parameters": {"w": [np.pi] * 2}}
    assert [record["version"] for record in http.get(f"{url}/history").json()["history"]] == [0]


def test_a_refused_replacement_leaves_the_session(http, url):
    http.put(url, json={**SGD, "parameters": {"w": [7]}})
    assert http.put(f"{url}?if_exists=replace", json={**SGD, "parameters": {"w": [None]}}).status_code == 422
    assert http.put(f"{url}?if_exists=replace", json={"optimizer": {"name": "adma"}}).status_code == 422
    assert step(http, url, [1]).json()["parameters"] == {"w": [6]}


def test_patch_changes_hyperparameters_and_keeps_state(http, url):
    http.put(url, json={"optimizer": {"name": "sgd", "lr": 1, "momentum": 0.5}, "parameters": {"w": [0]}})
    step(http, url, [1])
    assert http.patch(url, json={"optimizer": {"lr": 0.25}}).json()["version"] == 1
    assert step(http, url, [1]).json()["parameters"] == {"w": [-1 - 0.25 * 1.5]}
    assert "fork" in http.patch(url, json={"optimizer": {"name": "adam"}}).json()["detail"]


def test_setting_parameters_keeps_state_and_new_names_need_add(http, url):
    http.put(url, json={"optimizer": {"name": "sgd", "lr": 1, "momentum": 0.5}, "parameters": {"w": [0]}})
    step(http, url, [2])
    refused = http.put(f"{url}/parameters", json={"parameters": {"w": [10], "v": [1]}})
    assert (refused.status_code, '"add": true' in refused.json()["detail"]) == (422, True)
    http.put(f"{url}/parameters", json={"parameters": {"w": [10], "v": [1]}, "add": True}).raise_for_status()
    assert step(http, url, [0]).json()["parameters"] == {"w": [9]}
    assert http.get(f"{url}/parameters").json()["parameters"] == {"w": [9], "v": [1]}


def test_a_tensor_with_no_gradient_is_left_alone(http, url):
    optimizer = {"name": "adamw", "lr": 0.5, "weight_decay": 0.5, "eps": 0}
    http.put(url, json={"optimizer": optimizer, "parameters": {"w": [1], "idle": [1]}})
    for _ in range(3):
        assert list(step(http, url, [1]).json()["parameters"]) == ["w"]
    # Its own count is still 0, so this is a first step: decay, then the rate times the sign.
    reply = http.post(f"{url}/step", json={"gradients": {"idle": [3]}}).json()
    assert reply["parameters"] == {"idle": pytest.approx([1 * 0.75 - 0.5])}


def test_empty_and_scalar_tensors_and_key_order(http, url):
    http.put(url, json={**SGD, "parameters": {"a": [1], "e": [], "s": 3, "z": [[], []]}})
    reply = http.post(f"{url}/step", json={"gradients": {"z": [[], []], "s": 2, "e": [], "a": [4]}}).json()
    assert reply["parameters"] == {"a": [-3], "e": [], "s": 1, "z": [[], []]}


def test_json_keeps_a_doubles_precision_unless_told_otherwise(http, url):
    for dtype, expected in [("float64", 1e8 - 0.001), ("float32", 1e8)]:
        settings = {"optimizer": {"name": "sgd", "lr": 0.001}, "dtype": dtype}
        http.put(url + dtype, json={**settings, "parameters": {"w": [1e8]}})
        assert step(http, url + dtype, [1]).json()["parameters"] == {"w": [expected]}


def test_formats_mix_and_the_official_library_reads_replies(http, url):
    http.put(url, json=SGD)
    weights = {"w": np.array([[1, 2], [3, 4]], np.float32), "n": np.array(7)}
    http.put(f"{url}/parameters", content=safetensors.numpy.save(weights), headers={"Content-Type": BINARY})
    ones = safetensors.numpy.save({"w": np.ones((2, 2), np.float16)})
    binary = http.post(f"{url}/step", content=ones, headers={"Content-Type": "application/octet-stream"})
    assert binary.headers["Content-Type"] == BINARY
    assert safetensors.numpy.load(binary.content)["w"].tolist() == [[0, 1], [2, 3]]
    as_json = http.post(
        f"{url}/step", content=ones, headers={"Content-Type": BINARY, "Accept": "application/json"}
    )
    assert as_json.json()["parameters"] == {"w": [[-1, 0], [1, 2]]}
    saved = http.get(f"{url}/parameters", headers={"Accept": BINARY}).content
    assert {k: v.dtype for k, v in safetensors.numpy.load(saved).items()} == {"w": np.float32, "n": np.int64}
    assert (
        http.put(f"{url}/parameters", content=saved, headers={"Content-Type": BINARY}).json()["version"] == 3
    )


def test_a_minimal_reply_has_no_tensors(http, url):
    http.put(url, json={**SGD, "parameters": {"w": [0]}})
    reply = http.post(f"{url}/step", json={"gradients": {"w": [2]}}, headers={"Prefer": "return=minimal"})
    assert reply.json() == {"version": 1, "step": 1, "lr": 1, "gradient_norm": 2}


def test_a_repeat_applies_once_and_gets_the_current_parameters(http, url):
    def send(gradient, key):
        body = {"gradients": {"w": gradient}, "base_version": 0}
        return http.post(f"{url}/step", json=body, headers={"Idempotency-Key": key})

    for _ in range(2):
        created = http.put(url, json={**SGD, "parameters": {"w": [0, 0]}}, headers={"Idempotency-Key": "c"})
        assert created.status_code == 201
    send([1, 2], "k")
    step(http, url, [8, 8])
    again = send([1, 2], '"k"').json()
    assert (again["replayed"], again["applied_version"], again["version"]) == (True, 1, 2)
    assert again["parameters"] == {"w": [-9, -10]}
    assert send([2, 1], "k").json()["code"] == "key_reused"
    assert [http.delete(url, headers={"Idempotency-Key": "d"}).status_code for _ in range(2)] == [204, 204]


def test_a_key_with_a_sequence_applies_each_number_once(http, url):
    http.put(url, json={**SGD, "parameters": {"w": [0]}})
    statuses = []
    for sequence in (1, 2, 2, 1, 5):
        headers = {"Idempotency-Key": "lane", "Idempotency-Sequence": str(sequence)}
        statuses.append(http.post(f"{url}/step", json={"gradients": {"w": [1]}}, headers=headers).status_code)
    assert statuses == [200, 200, 200, 409, 200]
    assert http.get(f"{url}/parameters").json()["parameters"] == {"w": [-3]}


def test_concurrent_writers_lose_nothing_and_concurrent_repeats_apply_once(http, url):
    http.put(url, json={**SGD, "parameters": {"w": [0]}})

    def send(number):
        headers = {"Idempotency-Key": str(number // 3)}
        return http.post(f"{url}/step", json={"gradients": {"w": [2.0 ** (number // 3)]}}, headers=headers)

    with ThreadPoolExecutor(12) as threads:
        replies = [reply.json() for reply in threads.map(send, range(120))]
    assert sorted(reply["version"] for reply in replies if "replayed" not in reply) == list(range(1, 41))
    assert http.get(f"{url}/parameters").json()["parameters"] == {"w": [1 - 2.0**40]}


def test_a_stale_base_version_is_told_the_current_one(http, url):
    http.put(url, json={**SGD, "parameters": {"w": [0]}})
    assert step(http, url, [1], base_version=0).status_code == 200
    for wrong in (0, 2):
        stale = step(http, url, [1], base_version=wrong)
        assert (stale.status_code, stale.json()["code"], stale.json()["version"]) == (409, "stale", 1)


def test_a_wait_ends_with_a_version_a_timeout_or_the_deletion(http, url):
    http.put(url, json={**SGD, "parameters": {"w": [0]}})
    assert http.get(f"{url}/parameters?after=0&wait=0.05").status_code == 204
    with ThreadPoolExecutor(2) as threads:
        next_version = threads.submit(http.get, f"{url}/parameters?after=0&wait=50")
        never = threads.submit(http.get, f"{url}/parameters?after=9&wait=50")
        step(http, url, [1])
        assert next_version.result().json()["parameters"] == {"w": [-1]}
        http.delete(url)
        assert never.result().status_code == 404


def test_the_list_pages_and_searches(http, name):
    names = sorted(f"{name}.{suffix}" for suffix in ("a", "a b", "a/b", "{x}", "Ünï", "実験", "100%", "a.b"))
    for each in names:
        assert http.put(f"/v1/sessions/{quote(each, safe='')}", json=SGD).json()["name"] == each
    listed = []
    query = {"search": f"{name}.".upper(), "limit": 3, "after": ""}
    while query["after"] is not None:
        page = http.get("/v1/sessions", params=query).json()
        listed += [session["name"] for session in page["sessions"]]
        query["after"] = page["next"]
    assert listed == names


def test_a_late_repeat_does_not_undo_a_later_replacement(http, url):
    def replace(key):
        body = {**SGD, "parameters": {"w": [0]}}
        return http.put(f"{url}?if_exists=replace", json=body, headers={"Idempotency-Key": key})

    def send(**headers):
        return http.post(f"{url}/step", json={"gradients": {"w": [1]}}, headers=headers)

    own = {"Idempotency-Key": "step-1"}
    sequenced = {"Idempotency-Key": "k", "Idempotency-Sequence": "1"}
    assert [replace("first").status_code, send(**own).status_code, send(**sequenced).status_code] == [
        201,
        200,
        200,
    ]
    replace("second")
    assert (send(**own).json()["version"], send(**sequenced).status_code) == (1, 409)
    assert replace("first").json()["replayed"]
    assert http.get(f"{url}/parameters").json() == {"version": 1, "step": 1, "parameters": {"w": [-1]}}


def test_a_key_is_refused_with_another_if_exists_or_id(client, http, name):
    settings = {"optimizer": {"name": "sgd"}, "parameters": {"w": [0]}, "key": "k"}
    client.create(name, **settings).step({"w": [1]})
    with pytest.raises(gradwire.KeyReused):
        client.create(name, if_exists="replace", **settings)
    statuses = []
    for _ in range(2):
        session_id = client.create(name, if_exists="replace", optimizer={"name": "sgd"}).status()["id"]
        deleted = http.delete(f"/v1/sessions/{name}?id={session_id}", headers={"Idempotency-Key": "d"})
        statuses.append(deleted.status_code)
    assert statuses == [204, 422]


def test_a_stale_step_may_not_replace_parameters(client, name):
    session = client.create(name, optimizer={"name": "sgd", "lr": 1}, parameters={"w": [0]}, max_staleness=9)
    session.step({"w": [-10]})
    with pytest.raises(gradwire.Stale, match="erase"):
        session.step({"w": [-1]}, parameters={"w": [0.5]}, base_version=0)
    assert session.step({"w": [-1]}, base_version=0)["w"] == [11]
