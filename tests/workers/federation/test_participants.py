"""The SDK's loop, and many clients waiting at once."""

import asyncio
import resource
import select
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import psutil
import pytest

import gradwire
from gradwire import codec
from gradwire._site.participant import Participant
from tests.support.processes import Server, eventually


def add(round, amount):
    return round.submit({"w": round.parameters["w"] + amount})


def test_participants_keep_in_step(federate):
    session = federate({"w": 0}, quorum=3)

    def take_part(i):
        return [(round.version, add(round, i)) for round in session.rounds(str(i), until_version=4)]

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(take_part, (1, 2, 6))) == [[(version, True) for version in range(4)]] * 3
    assert session.parameters()["w"] == 12


def test_a_participant_asks_for_the_status_only_when_the_session_has_changed(federate, monkeypatch):
    session = federate({"w": 0}, quorum=1)
    asked = []
    real = Participant._status
    monkeypatch.setattr(Participant, "_status", lambda *given: asked.append(1) or real(*given))
    rounds = session.rounds("a", timeout_s=0.1)
    assert [add(next(rounds), 1) for _ in range(4)] == [True] * 4
    assert len(asked) == 1
    session.set_cohort(["b"])
    with pytest.raises(TimeoutError):
        next(rounds)


def test_what_a_federated_read_returns_can_be_put_back(federate, http):
    url = f"/v1/sessions/{federate({'w': 7}, quorum=1).name}"
    read = http.get(f"{url}/parameters").json()
    assert (read["round"], read["revision"]) == (1, http.get(url).json()["revision"])
    assert http.put(f"{url}/parameters", json=read).json()["version"] == 1


def test_a_late_participant_moves_to_the_next_round_and_keeps_no_error_from_the_lost_one(federate):
    session = federate({"w": [0, 0]}, quorum=1)
    slow = session.rounds("slow", compression="int8")
    round = next(slow)
    add(next(session.rounds("quick")), 1)
    assert add(round, np.array([127, 0.4])) is False
    round = next(slow)
    assert (round.version, add(round, np.array([127, 0.4]))) == (1, True)
    assert session.parameters()["w"].tolist() == [128, 1]


def test_a_waiting_participant_joins_again_when_the_round_is_abandoned(federate):
    session = federate({"w": 0}, quorum=2)
    rounds = session.rounds("a")
    add(next(rounds), 1)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(next, rounds)
        session.abandon_round()
        assert add(waiting.result(60), 1)
    assert session.status()["round"]["clients"] == ["a"]


def test_no_round_is_offered_to_one_who_is_in_it_sat_it_out_or_is_not_chosen(federate):
    session = federate({"w": 0}, cohort=["in", "idle"])
    add(next(session.rounds("in")), 1)
    idle = session.rounds("idle", timeout_s=0.1)
    next(idle)
    for rounds in (session.rounds("in", timeout_s=0.1), idle, session.rounds("other", timeout_s=0.1)):
        with pytest.raises(TimeoutError):
            next(rounds)


def test_a_buffered_participant_sends_deltas_however_stale(federate):
    session = federate({"w": 0, "n": np.int64(0)}, mode="buffered", quorum=1, staleness_exponent=1)
    for count, round in enumerate([next(session.rounds(client)) for client in "ab"], 1):
        assert round.submit({"w": 4, "n": np.int64(count)})
    assert dict(session.parameters()) == {"w": 6, "n": 2}


def test_an_elastic_participant_goes_on_from_its_own_parameters(federate, server):
    name = federate({"w": 0}, mode="elastic", alpha=0.25).name

    async def take_part():
        async with gradwire.AsyncClient(server.url) as client:
            starts = []
            async for round in client.session(name).rounds("a", until_version=3):
                starts.append(round.parameters["w"].item())
                await add(round, 4)
            return starts

    assert asyncio.run(take_part()) == [0, 3, 5.5]


def test_torch_models_federate_with_their_buffers_and_tied_weights(client, name):
    torch = pytest.importorskip("torch")
    from gradwire.torch import buffers_of, load, tensors_of

    def build():
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 4))
        model[2].weight = model[0].weight
        return model

    torch.manual_seed(0)
    models = [build(), build()]
    merged = build()
    session = client.create(
        name, parameters=tensors_of(merged), buffers=buffers_of(merged), federation={"quorum": 2}
    )
    for i, model in enumerate(models):
        round = next(session.rounds(str(i)))
        load(model, round.parameters)
        model(torch.randn(8, 4)).square().mean().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        round.submit(tensors_of(model))
    load(merged, session.parameters(after=0))
    for key, value in merged.state_dict().items():
        mean = (models[0].state_dict()[key] + models[1].state_dict()[key]) / 2
        torch.testing.assert_close(value, mean.to(value.dtype))


def test_stalled_uploads_hold_up_no_other_contribution(federate, server):
    delta = {"w": np.ones(1 << 19, np.float32)}
    session = federate(delta, quorum=12)
    head = f"POST /v1/sessions/{session.name}/updates HTTP/1.1\r\nHost: localhost\r\n"
    head += f"Content-Length: {1 << 21}\r\n\r\n"
    with ExitStack() as stack, ThreadPoolExecutor(12) as pool:
        stalled = [
            stack.enter_context(socket.create_connection(("127.0.0.1", server.port))) for _ in range(6)
        ]
        for connection in stalled:
            connection.sendall(head.encode())
        list(pool.map(lambda i: session.submit(deltas=delta, client=str(i), base_version=0), range(12)))
        assert select.select(stalled, [], [], 0)[0] == []  # none had to be dropped first
    assert (session.parameters()["w"] == 2).all()


def test_a_thousand_waiters_share_one_copy_of_the_reply(tmp_path):
    waiters = 1000
    size = 1 << 20
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4096)), hard))

    async def wait(port):
        connection = socket.socket()
        # A small window, so that the kernel does not take a thousand replies off the server's hands.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        connection.setblocking(False)
        await asyncio.get_running_loop().sock_connect(connection, ("127.0.0.1", port))
        reader, writer = await asyncio.open_connection(sock=connection)
        writer.write(
            b"GET /v1/sessions/crowd/parameters?after=0&wait=200 HTTP/1.1\r\nHost: localhost\r\n"
            b"Accept: application/vnd.safetensors\r\nConnection: close\r\n\r\n"
        )
        return reader, writer, await reader.readuntil(b"\r\n\r\n")

    async def crowd(server, session):
        process = psutil.Process(server.process.pid)
        waits = [asyncio.create_task(wait(server.port)) for _ in range(waiters)]
        await asyncio.to_thread(eventually, lambda: process.num_fds() > waiters)
        before = process.memory_info().rss
        assert not any(task.done() for task in waits)
        await asyncio.to_thread(session.submit, deltas={"w": np.ones(size)}, client="a", base_version=0)
        # Nobody has read a body yet, so the server is in the middle of all the replies.
        streams = await asyncio.gather(*waits)
        assert process.memory_info().rss - before < waiters * 4 * size / 10
        for i, (reader, writer, head) in enumerate(streams):
            assert head.startswith(b"HTTP/1.1 200")
            if i % 100 == 0:
                fields, tensors = codec.decode(np.frombuffer(await reader.read(), np.uint8))
                assert (fields["version"], tensors["w"].sum()) == (1, size)
            writer.close()

    with Server(tmp_path) as server, server.client() as client:
        model = {"w": np.zeros(size, np.float32)}
        asyncio.run(crowd(server, client.create("crowd", parameters=model, federation={"quorum": 1})))


def test_a_loop_waits_out_an_outage_and_says_so(tmp_path, caplog):
    with Server(tmp_path) as server, server.client(retry_s=0) as client, ThreadPoolExecutor(2) as pool:
        session = client.create("outage", parameters={"w": 0}, federation={"quorum": 2})
        waiting = session.rounds("a")
        add(next(waiting), 1)
        training = next(session.rounds("b"))
        server.kill()
        outcomes = [pool.submit(next, waiting), pool.submit(add, training, 3)]
        try:
            eventually(lambda: caplog.text.count("waiting for the server") == 2)
        finally:
            server.start()
        assert outcomes[1].result(60) is True
        assert outcomes[0].result(60).parameters["w"] == 2


def test_a_contribution_that_succeeds_is_true(federate):
    assert federate({"w": 0}, quorum=2).submit(deltas={"w": 1}, client="a", base_version=0)
