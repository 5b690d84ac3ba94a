"""Through a real nginx: the manual's configuration, and a careless one that decodes paths."""

import re
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import numpy as np
import pytest

import gradwire
from tests.support.paths import ROOT
from tests.support.processes import Process, Server, free_port
from tests.support.topologies import certificate

NGINX = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
KEY = "a-key-for-tests"
SGD = {"name": "sgd", "lr": 1}

pytestmark = pytest.mark.skipif(not NGINX, reason="needs nginx")


class Nginx(Process):
    def __init__(self, folder, upstream):
        self.port = free_port()
        self.certificate, key = certificate(folder)
        (location,) = re.findall(r"```nginx\n(.*?)```", (ROOT / "docs/operations.md").read_text(), re.DOTALL)
        temporary = " ".join(
            f"{kind}_temp_path {folder};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        )
        (folder / "nginx.conf").write_text(
            f"""daemon off; master_process off; pid {folder}/pid; events {{}}
            http {{ access_log off; {temporary}
              server {{
                listen 127.0.0.1:{self.port} ssl;
                ssl_certificate {self.certificate}; ssl_certificate_key {key};
                {location.replace("127.0.0.1:8750", upstream)}
                location /careless/ {{ proxy_pass http://{upstream}/; }}
              }}
            }}"""
        )
        super().__init__([NGINX, "-e", "stderr", "-c", folder / "nginx.conf"], folder / "nginx.log")

    def ready(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True

    def url(self, prefix):
        return f"https://127.0.0.1:{self.port}/{prefix}"

    def client(self, prefix, key=KEY):
        return gradwire.Client(self.url(prefix), api_key=key, ca_file=self.certificate)


@pytest.fixture(scope="module")
def nginx(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nginx")
    with (
        Server(folder, env={"GRADWIRE_API_KEY": KEY}) as server,
        Nginx(folder, f"127.0.0.1:{server.port}") as running,
    ):
        yield running


@pytest.mark.parametrize("prefix", ["gradwire", "careless"])
def test_no_name_reaches_another_session(nginx, prefix):
    base = f"{prefix}-b"
    shapes = [
        "{}",
        "a/../{}",
        "{}/",
        "/{}",
        "./{}",
        "{}/tokens",
        "{}%2F",
        "{}?x=1",
        "{}#x",
        "{} +;",
        "a\\..\\{}",
        "{}é",
    ]
    with nginx.client(prefix) as client:
        sessions = [
            client.create(shape.format(base), optimizer=SGD, parameters={"w": [i]})
            for i, shape in enumerate(shapes)
        ]
        for i, session in enumerate(sessions):
            assert session.step({"w": [-0.5]})["w"] == [i + 0.5]
            with nginx.client(prefix, session.create_token("a")["token"]) as site:
                assert site.session(session.name).status()["name"] == session.name
        for session in sessions[1:]:
            session.delete()
        assert [each["name"] for each in client.sessions(search=base)] == [base]


def test_large_bodies_long_polls_escaped_slashes_and_the_dashboard_pass(nginx):
    with nginx.client("gradwire") as client, ThreadPoolExecutor() as pool:
        session = client.create("team/large", optimizer=SGD, parameters={"w": np.zeros(2_000_000)})
        waiting = pool.submit(session.parameters, after=0)
        session.step({"w": -np.ones(2_000_000)})
        assert set(np.unique(waiting.result(60)["w"])) == {1}
    context = httpx.create_ssl_context()
    context.load_verify_locations(nginx.certificate)
    with httpx.Client(base_url=nginx.url("gradwire/"), verify=context, trust_env=False) as http:
        assert (
            http.get("v1/sessions/team%2Flarge", headers={"Authorization": f"Bearer {KEY}"}).json()["version"]
            == 1
        )
        links = re.findall(r'(?:src|href)="([^"#]+)"', http.get("").text)
        assert links
        for link in links:
            assert not link.startswith("/") and http.get(link).status_code == 200
