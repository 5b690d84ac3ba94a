"""HTTPS, for the blocking and the asyncio client alike."""

import asyncio
import inspect
import socket
import threading

import httpx
import numpy as np
import pytest

import gradwire
from tests.support.processes import Server
from tests.support.topologies import certificate


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    return {owner: certificate(tmp_path_factory.mktemp(owner)) for owner in ("server", "member", "stranger")}


@pytest.fixture(scope="module")
def url(tmp_path_factory, certificates):
    """That of a server which admits only the member."""
    cert, key = certificates["server"]
    flags = ["--tls-cert", cert, "--tls-key", key, "--tls-client-ca", certificates["member"][0]]
    with Server(tmp_path_factory.mktemp("tls"), "--device", "numpy", *flags) as server:
        yield server.url


@pytest.fixture
def member(certificates):
    cert, key = certificates["member"]
    return {"ca_file": certificates["server"][0], "cert_file": cert, "key_file": key, "retry_s": 0}


@pytest.fixture(params=[gradwire.Client, gradwire.AsyncClient])
def kind(request):
    return request.param


async def result(call):
    return await call if inspect.isawaitable(call) else call


def list_sessions(kind, url, options):
    async def main():
        client = kind(url, **options)
        try:
            return await result(client.sessions())
        finally:
            await result(client.close())

    return asyncio.run(main())


def test_steps_share_one_connection_and_pass_httpx_by(kind, url, member, name, monkeypatch):
    opened = []
    connect = socket.create_connection
    monkeypatch.setattr(socket, "create_connection", lambda *given: opened.append(1) or connect(*given))
    monkeypatch.delattr(httpx, "HTTPTransport")
    monkeypatch.delattr(httpx, "AsyncHTTPTransport")
    large = np.arange(3_000_000, dtype=np.float32)

    async def main():
        client = kind(url, **member)
        first = {"large": large, "small": [1.0]}
        session = await result(client.create(name, optimizer={"name": "sgd", "lr": 1}, parameters=first))
        assert (await result(session.step({"small": [3.0]})))["small"] == [-2]
        np.testing.assert_array_equal((await result(session.step({"large": -large})))["large"], 2 * large)
        await result(client.close())

    asyncio.run(main())
    assert len(opened) == 1


def test_a_cancelled_wait_leaves_the_other_calls_their_own_answers(url, member, name, tmp_path):
    async def main():
        async with gradwire.AsyncClient(url, **member) as client:
            session = await client.create(name, optimizer={"name": "sgd", "lr": 1}, parameters={"w": 0})
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(session.parameters(after=0), 0.1)
            replies = await asyncio.gather(*(session.step({"w": -1}) for _ in range(4)))
            assert sorted(reply["w"] for reply in replies) == [1, 2, 3, 4]
            await session.save(tmp_path / "file")
            assert (tmp_path / "file").read_bytes() == (await session.checkpoint()).tobytes()

    asyncio.run(main())


@pytest.mark.parametrize("trusted", ["stranger", None])
def test_a_server_that_is_not_trusted_is_refused(kind, url, member, certificates, trusted):
    ca_file = trusted and certificates[trusted][0]
    with pytest.raises(gradwire.Unavailable, match="CERTIFICATE_VERIFY_FAILED"):
        list_sessions(kind, url, member | {"ca_file": ca_file})


def test_a_certificate_for_another_host_is_refused(kind, url, member):
    with pytest.raises(gradwire.Unavailable, match="Hostname mismatch"):
        list_sessions(kind, url.replace("127.0.0.1", "localhost"), member)


@pytest.mark.parametrize(
    ("owner", "says"), [(None, "give this client a cert_file"), ("stranger", "no answer")]
)
def test_only_the_member_s_certificate_gets_in(kind, url, member, certificates, owner, says):
    cert, key = certificates.get(owner, (None, None))
    with pytest.raises(gradwire.Unavailable, match=says):
        list_sessions(kind, url, member | {"cert_file": cert, "key_file": key})


@pytest.mark.parametrize("option", ["ca_file", "cert_file"])
def test_a_file_that_cannot_be_loaded_is_named(kind, url, member, option, tmp_path):
    with pytest.raises(gradwire.Invalid, match=f"cannot load {option} .*absent.pem"):
        list_sessions(kind, url, member | {option: tmp_path / "absent.pem"})


@pytest.mark.parametrize("hangs_up", [False, True])
def test_a_handshake_that_gets_no_answer_ends(kind, member, hangs_up):
    def hang_up():
        with listener.accept()[0] as peer:
            peer.recv(1 << 16)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        if hangs_up:
            threading.Thread(target=hang_up, daemon=True).start()
        url = f"https://127.0.0.1:{listener.getsockname()[1]}"
        with pytest.raises(gradwire.Unavailable, match="EOF|closed" if hangs_up else "timed out"):
            list_sessions(kind, url, member | {"timeout_s": 60 if hangs_up else 0.1})
