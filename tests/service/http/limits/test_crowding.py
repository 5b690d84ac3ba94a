"""Slow, stalled and numerous clients must not starve the others."""

import select
import time
from contextlib import ExitStack

import numpy as np
import pytest

from tests.support.processes import Server, eventually
from tests.support.wire import BINARY, Wire, head

LARGE = "/v1/sessions/large"
STEP = {"gradients": {"w": 1}}


def stalled_upload(server, path, size, headers=()):
    """A request that has been given its memory, and sends nothing."""
    wire = Wire(server, head("POST", path, size, {**BINARY, "Expect": "100-continue", **dict(headers)}))
    assert b"100 Continue" in wire.socket.recv(100)
    return wire


def answered(wires):
    ready = select.select([wire.socket for wire in wires], [], [], 0)[0]
    return [wire for wire in wires if wire.socket in ready]


def test_overload_gets_429_and_a_stalled_upload_gives_way(small, http, url):
    zeros = {"w": np.zeros(3_000_000)}
    with stalled_upload(small, f"{LARGE}/step", 48 << 20) as stalled:
        with Wire(small, head("POST", f"{LARGE}/step", 24 << 20, BINARY)) as wire:
            refused = wire.response()
            assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
            assert b"--max-in-flight" in refused.read()
        assert http.post(f"{url}/step", json=STEP).status_code == 200
        with small.client() as client:
            before = client.session("large").status()["step"]
            assert client.session("large").step(zeros).info["step"] == before + 1
        status, problem = stalled.answer()
        assert status == 408 and "--min-rate" in problem["detail"]


def test_replies_count_and_stalled_readers_give_way(small, http):
    with ExitStack() as stack:
        # Their checkpoints, all together, would be more than the server's memory.
        wires = [stack.enter_context(Wire(small, head("GET", f"{LARGE}/checkpoint"))) for _ in range(30)]
        statuses = [wire.response().status for wire in wires]
        assert set(statuses) == {200, 429}
        with small.client() as client:
            assert not client.session("large").parameters()["w"].any()


@pytest.mark.parametrize("accept", ["application/vnd.safetensors", "application/json"])
def test_readers_of_one_version_count_once(small, accept):
    request = head("GET", f"{LARGE}/parameters", headers={"Accept": accept})
    with ExitStack() as stack:
        wires = [stack.enter_context(Wire(small, request)) for _ in range(30)]
        assert [wire.response().status for wire in wires] == [200] * 30


def test_one_participant_gets_only_a_share(small, http, name):
    url = f"/v1/sessions/{name}"
    http.put(url, json={"federation": {"quorum": 2}}).raise_for_status()
    a, b = (
        {"Authorization": f"Bearer {http.post(f'{url}/tokens', json={'client': c}).json()['token']}"}
        for c in "ab"
    )
    with stalled_upload(small, f"{url}/updates", 6 << 20, a):
        with Wire(small, head("POST", f"{url}/updates", 6 << 20, BINARY | a)) as second:
            assert second.answer()[0] == 429
        with stalled_upload(small, f"{url}/updates", 6 << 20, b):
            pass


def test_polls_are_limited_and_a_hang_up_frees_a_place(small, http, url):
    poll = head("GET", f"{url}/parameters?after=0&wait=300")
    with ExitStack() as stack:
        wires = [stack.enter_context(Wire(small, poll)) for _ in range(17)]
        (refused,) = eventually(lambda: answered(wires))
        status, problem = refused.answer()
        assert status == 429 and "--max-polls" in problem["detail"]
        wires.remove(refused)
        wires.pop().socket.close()
        eventually(lambda: http.get(f"{url}/parameters?after=0&wait=0.01").status_code == 204, 20)
        http.post(f"{url}/step", json=STEP).raise_for_status()
        assert [wire.answer()[1]["parameters"] for wire in wires] == [{"w": -1}] * 15


def test_requests_run_while_a_large_json_body_is_read(small, url):
    # The fault is in the last number, so all the time until the answer goes on parsing.
    body = b'{"gradients": {"w": [%s null]}}' % (b"0.3333333333333333," * 10**6)

    def served_meanwhile():
        with Wire(small, head("POST", f"{url}/step", len(body)) + body[:-1]) as wire, Wire(small) as other:

            def ask():
                other.send(head("GET", "/healthz"))
                return other.answer()[0] == 200

            assert all(ask() for _ in range(100))  # by now the server has read all that was sent
            wire.send(body[-1:])
            served = 0
            while not answered([wire]):
                served += ask()
            assert wire.answer()[0] == 422
        return served

    eventually(lambda: served_meanwhile() >= 50, what="serving during the parse")


def test_too_many_requests_sent_ahead_close_the_connection(small, url):
    with Wire(small, head("GET", f"{url}/parameters?after=0&wait=1") * 100) as wire:
        assert wire.answer()[0] == 429


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    flags = "--device numpy --max-stall-s 2 --min-rate 100 --max-connections 8"
    with Server(tmp_path_factory.mktemp("strict"), *flags.split()) as running:
        with running.client() as client:
            client.create("a", optimizer={"name": "sgd", "lr": 1}, parameters={"w": 0.0})
        yield running
        assert '"level": "error"' not in running.output()


def test_slow_transfers_end_while_steady_ones_and_waits_go_on(strict):
    step = head("POST", "/v1/sessions/a/step", 10**5)
    with (
        Wire(strict) as silent,
        Wire(strict, b"GET /healthz HTTP/1.1\r\nHo") as half_headers,
        Wire(strict, step) as dribbling,
        Wire(strict, step) as steady,
        Wire(strict, head("GET", "/v1/sessions/a/parameters?after=0&wait=60")) as waiting,
    ):
        sent = 0
        while not answered([dribbling]):
            dribbling.send(b" ")
            steady.send(b" " * 100)
            sent += 100
            time.sleep(0.1)
        assert dribbling.answer()[0] == half_headers.answer()[0] == 408
        assert silent.socket.recv(1) == b""
        steady.send(b'{"gradients": {"w": 1}}'.ljust(10**5 - sent))
        assert steady.answer()[1]["parameters"] == waiting.answer()[1]["parameters"] == {"w": -1}


def test_idle_connections_make_way_and_busy_ones_do_not(strict):
    poll = head("GET", "/v1/sessions/a/parameters?after=99&wait=60")
    with ExitStack() as stack:
        for _ in range(20):
            stack.enter_context(Wire(strict))
        with strict.client() as client:
            assert [session["name"] for session in client.sessions()] == ["a"]

        for _ in range(8):
            wire = stack.enter_context(Wire(strict, head("GET", "/healthz") + poll))
            assert wire.answer()[0] == 200
        with Wire(strict) as wire:
            status, problem = wire.answer()
        assert status == 429 and "--max-connections" in problem["detail"]
