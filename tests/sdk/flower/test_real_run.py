"""The strategy in Flower's own runtime: a SuperLink, two SuperNodes and `flwr run`, all on loopback."""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from tests.support.processes import Process, environment, eventually, free_port

pytest.importorskip("flwr")

PROGRAMS = Path(sys.executable).parent


class Listening(Process):
    """One of Flower's programs, which is killed with all that it started."""

    def __init__(self, program, flags, folder, env):
        self.port = free_port()
        address = ["--insecure", "--host", "127.0.0.1", "--port", self.port]
        super().__init__([PROGRAMS / program, *address, *flags], folder / f"{program}-{self.port}.log", env)

    def ready(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def stop(self):
        children = psutil.Process(self.process.pid).children(recursive=True)
        self.kill()
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.kill()


def flower_run(folder, server, rounds):
    """Starts Flower afresh, with no memory of an earlier run, and kills it once `rounds` are done."""
    path = f"{PROGRAMS}{os.pathsep}{os.environ['PATH']}"
    env = {"FLWR_HOME": str(folder), "GRADWIRE_URL": server.url, "PATH": path}
    with ExitStack() as stack:
        flags = ["--disable-runtime-dependency-installation"]
        link = stack.enter_context(Listening("flower-superlink", flags, folder, env))
        address = f"127.0.0.1:{link.port}"
        for target in (2, 6):
            flags = ["--superlink", address, "--node-config", f"target={target}"]
            home = {"FLWR_HOME": str(folder / f"node-{target}")}
            stack.enter_context(Listening("flower-supernode", flags, folder, env | home))
        (folder / "config.toml").write_text(
            f'[superlink]\ndefault = "own"\n[superlink.own]\naddress = "{address}"\ninsecure = true\n'
        )
        app = Path(__file__).with_name("app")
        command = [PROGRAMS / "flwr", "run", app, "own", "--run-config", f"rounds={rounds}"]
        subprocess.run(command, env=environment(**env), check=True, timeout=120)
        with server.client() as client:
            eventually(lambda: [s for s in client.sessions(search="pull") if s["version"] == rounds], 200)
            return client.session("pull").parameters()["w"].item()


@pytest.mark.timeout(600)
def test_a_restarted_flower_server_resumes_with_its_momentum(server, tmp_path):
    # The weighted target is 5. The deltas are 2.5 and then 1.25, which momentum makes 2.5 as well.
    assert flower_run(tmp_path / "first", server, rounds=1) == 2.5
    assert flower_run(tmp_path / "second", server, rounds=2) == 5
