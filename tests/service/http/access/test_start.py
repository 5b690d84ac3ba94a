"""TLS, and the settings that the server refuses to start with."""

import socket
import ssl
import subprocess
import time

import numpy as np
import psutil
import pytest

import gradwire
from gradwire_service.config import Config
from tests.support import topologies
from tests.support.processes import GRADWIRE, Redis, Server, environment
from tests.support.wire import BINARY, head


@pytest.fixture
def certificate(tmp_path):
    return topologies.certificate(tmp_path)


def test_an_upload_that_breaks_off_under_tls_leaves_no_body_behind(tmp_path, certificate):
    cert, key = certificate
    part = bytes(30_000_000)
    tls = ssl.create_default_context(cafile=cert)
    flags = ("--device", "numpy", "--durability", "memory", "--tls-cert", cert, "--tls-key", key)
    with Server(tmp_path, *flags) as server:
        process = psutil.Process(server.process.pid)
        before = process.memory_info().rss
        for _ in range(10):
            plain = socket.create_connection(("127.0.0.1", server.port))
            with tls.wrap_socket(plain, server_hostname="127.0.0.1") as sender:
                sender.sendall(head("POST", "/v1/sessions/a/step", len(part) + 1, BINARY) + part)
                time.sleep(0.3)  # the collector frees what is younger than a heartbeat anyway
        assert process.memory_info().rss - before < 5 * len(part)


def test_tls_with_a_private_certificate(tmp_path, certificate):
    cert, key = certificate
    with Server(tmp_path, "--device", "numpy", "--tls-cert", cert, "--tls-key", key) as server:
        assert server.url.startswith("https://")
        with server.client(ca_file=cert) as client:
            w = np.arange(500_000.0)
            session = client.create("a", optimizer={"name": "sgd", "lr": 1}, parameters={"w": w})
            np.testing.assert_array_equal(session.step({"w": np.ones_like(w)})["w"], w - 1)
        with (
            server.client(ca_file=cert, api_key="gwt_wrong", retry_s=0) as client,
            pytest.raises(gradwire.Unauthorized),  # The refusal comes while the body is still being sent.
        ):
            client.session("a").step({"w": np.ones(8_000_000)})
        with server.client(retry_s=0) as client, pytest.raises(gradwire.Error, match="CERTIFICATE"):
            client.sessions()
        assert '"level": "error"' not in server.output()


@pytest.mark.parametrize(
    ("flags", "words"),
    [(["--host", "0.0.0.0"], "set GRADWIRE_API_KEY"), (["--tls-cert", __file__], "PEM certificate")],
)
def test_a_refusal_to_start_is_one_line(tmp_path, flags, words):
    command = [*GRADWIRE, "serve", "--port", "0", "--data-dir", tmp_path, *flags]
    done = subprocess.run(command, capture_output=True, text=True, env=environment(), timeout=120)
    assert done.returncode == 1
    assert words in done.stderr and done.stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"cors_origins": ("*",)}, "any web page"),
        ({"cors_origins": ("app.example",)}, "looks like"),
        ({"cors_origins": ("null",)}, "looks like"),
        ({"tls_key": "key.pem"}, "needs --tls-cert"),
        ({"api_key": "clé"}, "ASCII"),
    ],
)
def test_unsafe_or_unusable_settings(settings, words):
    with pytest.raises(gradwire.Invalid, match=words):
        Config(**settings).check()


def test_the_redis_password_is_never_printed(tmp_path):
    with Redis(tmp_path / "redis", "--requirepass", "hunter2") as redis:
        url = redis.url.replace("//", "//:hunter2@")
        with Server(tmp_path, "--no-worker", "--redis-url", url) as server, server.http() as http:
            redis.kill()
            failed = http.get("/v1/sessions")
            assert failed.status_code == 503
            assert str(redis.port) in failed.text and str(redis.port) in server.output()
            assert "hunter2" not in failed.text + server.output()


def test_only_clients_with_a_certificate_from_the_authority_get_in(tmp_path, certificate):
    cert, key = certificate
    member = dict(zip(("cert_file", "key_file"), topologies.certificate(tmp_path / "member"), strict=True))
    stranger = dict(zip(member, topologies.certificate(tmp_path / "stranger"), strict=True))
    flags = ("--tls-cert", cert, "--tls-key", key, "--tls-client-ca", member["cert_file"])
    with Server(tmp_path, "--device", "numpy", *flags) as server:
        with server.client(ca_file=cert, **member) as client:
            assert client.sessions() == []
        for options, hint in (({}, "cert_file"), (stranger, "no answer")):
            with (
                server.client(ca_file=cert, retry_s=0, **options) as client,
                pytest.raises(gradwire.Unavailable, match=hint),
            ):
                client.sessions()
        with pytest.raises(gradwire.Invalid, match="cannot load cert_file"):
            server.client(ca_file=cert, cert_file=member["cert_file"], key_file=key).sessions()
