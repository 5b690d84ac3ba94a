"""Input as people and their languages really send it gives the clean result, or says what to do."""

import gzip
import io
import json
import pickle
from importlib.metadata import version
from urllib.parse import quote

import numpy as np
import pytest
from packaging.version import Version
from safetensors.numpy import save

from tests.support.wire import BINARY, Wire, head

STEP = '{"gradients": {"w": [[2, 4, 6], [8, 10, 12]]}}'
STEPPED = [[-1, -2, -3], [-4, -5, -6]]
GRADIENT = np.array(json.loads(STEP)["gradients"]["w"], float)
FILE = save({"w": GRADIENT})


@pytest.fixture
def url(http, name):
    settings = {"optimizer": {"name": "sgd", "lr": 0.5}, "parameters": {"w": [[0, 0, 0], [0, 0, 0]]}}
    http.put(f"/v1/sessions/{name}", json=settings).raise_for_status()
    return f"/v1/sessions/{name}"


def saved(write):
    write(file := io.BytesIO(), GRADIENT)
    return file.getvalue()


def step(tensor):
    return f'{{"gradients": {{"w": {tensor}}}}}'


def typed(kind):
    return {"Content-Type": kind}


CLEAN = {
    "no content type": (STEP, {}),
    "curl": (STEP, typed("application/x-www-form-urlencoded")),
    "fetch": (STEP, typed("text/plain;charset=UTF-8")),
    "a charset and capitals": (STEP, typed("Application/JSON; charset=utf-8")),
    "a byte-order mark and CRLF": (
        "\ufeff" + json.dumps(json.loads(STEP), indent=1).replace("\n", "\r\n"),
        {},
    ),
    "exponents": (step("[[2.0, 4E0, 0.6e+1], [80e-1, 1E1, 12]]"), {}),
    "flat": (step('{"data": [2, 4, 6, 8, 10, 12], "shape": [2.0, 3.0], "dtype": "float32"}'), {}),
    "R's boxed scalars": (
        STEP[:-1] + ', "base_version": [0], "optimizer": {"lr": [0.5]}, "metrics": {"a": [1]}}',
        {},
    ),
    "R's empty lists": (STEP[:-1] + ', "parameters": [], "metrics": [], "optimizer": [], "groups": []}', {}),
    "R's NULL": (STEP[:-1] + ', "base_version": {}, "dtype": {}}', {}),
    "null for absent": (
        STEP[:-1] + ', "rows": null, "metrics": null, "optimizer": null, "groups": null}',
        {},
    ),
    "a float for an integer": (STEP[:-1] + ', "base_version": 0.0}', {}),
    "a file": (FILE, typed("application/octet-stream")),
    "a file with curl's type": (FILE, typed("application/x-www-form-urlencoded")),
    "chunked JSON": ([STEP[:9].encode(), STEP[9:].encode()], {}),
    "chunked JSON, long": ([STEP[:-1].encode(), *[b" " * 50_000] * 9, b"}"], {}),
    "a chunked file": ([FILE[:5], FILE[5:]], BINARY),
    "Java's offer of HTTP/2": (
        STEP,
        {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AA"},
    ),
}


@pytest.mark.parametrize("case", CLEAN)
def test_it_gives_the_clean_result(http, url, case):
    body, headers = CLEAN[case]
    reply = http.post(f"{url}/step", content=body, headers=headers)
    assert reply.status_code == 200, reply.text
    assert http.get(f"{url}/parameters").json() == {"version": 1, "step": 1, "parameters": {"w": STEPPED}}


REFUSED = {
    "null": (step("[[1, 2, null], [1, 2, 3]]"), {}, 422, "'w' holds null"),
    "NA": (step('[[1, 2, 3], [1, 2, "NA"]]'), {}, 422, "'w' holds \"NA\"; values must be finite"),
    "bare NaN": (step("[[1, 2, NaN], [1, 2, 3]]"), {}, 422, "'w' holds NaN"),
    "infinity": (step("[[1, 2, -Infinity], [1, 2, 3]]"), {}, 422, "'w' holds -Infinity"),
    "overflow": (step("[[1, 2, 1e999], [1, 2, 3]]"), {}, 422, "'w' holds a number too large"),
    "true": (step("[[1, 2, true], [1, 2, 3]]"), {}, 422, "'w' holds true, which is not a number"),
    "true for a rate": (STEP[:-1] + ', "optimizer": {"lr": true}}', {}, 422, "lr cannot be true"),
    "NaN as JavaScript prints it": (STEP[:-1] + ', "optimizer": {"lr": null}}', {}, 422, "lr"),
    "quoted numbers": (
        step('[["1,5", 2, 3], [1, 2, 3]]'),
        {},
        422,
        "'w' holds \"1,5\", which is not a number",
    ),
    "a printed list": (step('"[[1, 2, 3], [1, 2, 3]]"'), {}, 422, "which is not a number"),
    "ragged": (step("[[1, 2, 3], [1, 2]]"), {}, 422, "'w' is ragged"),
    "a typed array": (step('{"0": 1, "1": 2}'), {}, 422, "Array.from()"),
    "a typed array as data": (step('{"shape": [2, 3], "data": {"0": 1}}'), {}, 422, "Array.from()"),
    "typed arrays as rows": (step('[{"0": 1}, {"0": 2}]'), {}, 422, "Array.from()"),
    "transposed": (step("[[1, 2], [3, 4], [5, 6]]"), {}, 422, "looks transposed"),
    "flat with no shape": (step("[1, 2, 3, 4, 5, 6]"), {}, 422, '{"shape"'),
    "no names": ('{"gradients": [[1, 2, 3], [4, 5, 6]]}', {}, 422, "an object of names and tensors"),
    "a misspelt field": (STEP.replace("gradients", "gradient"), {}, 422, "did you mean 'gradients'"),
    "a misspelt setting": (STEP[:-1] + ', "optimizer": {"lrr": 1}}', {}, 422, "did you mean 'lr'"),
    "single quotes": (STEP.replace('"', "'"), {}, 400, "double quotes"),
    "a trailing comma": (STEP[:-1] + ",}", {}, 400, "at byte 46"),
    "two documents": (f"{STEP}\n{STEP}", {}, 400, "nothing more"),
    "cut JSON": (STEP[:30], {}, 400, "cut short"),
    "encoded twice": (json.dumps(STEP), {}, 400, "not a JSON object"),
    "UTF-16": (STEP.encode("utf-16"), {}, 400, "save it as UTF-8"),
    "Latin-1": ('{"gradients": {"é": 1}}'.encode("latin-1"), {}, 400, "UTF-8"),
    "gzip": (gzip.compress(STEP.encode()), {"Content-Encoding": "gzip"}, 415, "without Content-Encoding"),
    "a form": (STEP, typed("multipart/form-data; boundary=x"), 415, "--data-binary"),
    "JSON as binary": (STEP, BINARY, 400, "Content-Type: application/json"),
    "a pickle": (pickle.dumps({"w": GRADIENT}), BINARY, 400, "a pickle, not safetensors"),
    "a pickle with no type": (pickle.dumps({"w": GRADIENT}), {}, 400, "a pickle"),
    ".npy": (saved(np.save), BINARY, 400, "a .npy file"),
    ".npz": (saved(np.savez), BINARY, 400, "a zip file"),
    "a cut file": (FILE[:-1], BINARY, 400, "cut short"),
    "curl -d on a file": (FILE.replace(b"\0", b""), BINARY, 400, "--data-binary"),
    "a tensor twice": (
        save({"w": GRADIENT, "v": GRADIENT}).replace(b'"v"', b'"w"'),
        BINARY,
        400,
        "'w' twice",
    ),
}


@pytest.mark.parametrize("case", REFUSED)
def test_it_is_refused_with_the_cause(http, url, case):
    body, headers, status, words = REFUSED[case]
    refused = http.post(f"{url}/step", content=body, headers=headers)
    assert words in refused.json()["detail"]
    assert refused.status_code == status
    assert http.get(url).json()["version"] == 0


def test_a_large_float_printed_as_an_integer(http, url, name):
    """That is how JavaScript prints 1e20."""
    fork = http.post(f"{url}/fork", json={"name": f"{name}-fork", "clip": {"value": 10**20}})
    assert fork.json()["settings"]["clip"]["value"] == 1e20
    for huge in (10**20, str(10**20), 10**400):
        schedule = {"name": "exponential", "rate": 0.5, "every": huge}
        for fields in (
            {"schedule": schedule},
            {"max_staleness": huge},
            {"noise": {"scale": 1, "seed": huge}},
        ):
            assert http.patch(url, json=fields).status_code in (200, 400, 422)
            assert http.post(f"{url}/step", content=STEP).status_code == 200
            assert http.get(url).status_code == 200


def test_expect_100_continue(server, url):
    with Wire(server, head("POST", f"{url}/step", len(STEP), {"Expect": "100-continue"})) as wire:
        assert wire.socket.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        wire.send(STEP.encode())
        assert wire.answer()[1]["parameters"] == {"w": STEPPED}


def test_an_upload_that_breaks_off_changes_nothing(server, http, url):
    with Wire(server, head("POST", f"{url}/step", len(STEP) + 1) + STEP.encode()):
        pass
    assert http.post(f"{url}/step", content=STEP).json()["version"] == 1


@pytest.mark.parametrize(
    "text", ["layer/0/kernel:0", "重み", "وزن", "a b+c%2F?#", '"\\{x}', "😀", "step", "a/step"]
)
def test_names_in_any_script(http, name, text):
    url = f"/v1/sessions/{quote(name + text, safe='')}"
    created = http.put(url, json={"optimizer": {"name": "sgd", "lr": 1}, "parameters": {text: 1}})
    assert created.json()["name"] == name + text
    assert http.post(f"{url}/step", json={"gradients": {text: 3}}).json()["parameters"] == {text: -2}


def test_a_name_typed_into_the_address_unescaped(server):
    with Wire(server, head("GET", "/v1/sessions/é")) as wire:
        status, problem = wire.answer()
    assert status == 400 and "percent-encode" in problem["detail"]


def test_an_http_1_0_client_gets_a_large_reply_unchunked(server, client, name):
    client.create(name, optimizer={"name": "sgd"}, parameters={"w": np.arange(50_000.0)})
    with Wire(server, f"GET /v1/sessions/{name}/parameters HTTP/1.0\r\n\r\n".encode()) as wire:
        body = wire.socket.makefile("rb").read().partition(b"\r\n\r\n")[2]
    assert json.loads(body)["parameters"]["w"] == list(range(50_000))


def test_an_http_1_0_client_that_offers_an_upgrade_stays_one(server):
    with Wire(server, b"GET /healthz HTTP/1.0\r\nConnection: upgrade\r\nUpgrade: h2c\r\n\r\n") as wire:
        assert wire.socket.makefile("rb").read().endswith(b'{"status":"ok"}')


@pytest.mark.skipif(Version(version("uvicorn")) < Version("0.59"), reason="an older uvicorn may serve it")
def test_a_request_with_no_host_is_told_so(server):
    with Wire(server, b"GET /healthz HTTP/1.1\r\n\r\n") as wire:
        status, problem = wire.answer()
    assert status == 400 and "Host header" in problem["detail"]


def test_what_is_not_http(server):
    with Wire(server, b"\x16\x03\x01\x02\x00") as wire:
        status, problem = wire.answer()
    assert status == 400 and "not valid HTTP" in problem["detail"]
