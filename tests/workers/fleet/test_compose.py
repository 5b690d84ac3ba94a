"""The compose file, with no Docker engine: Compose validates it, and its commands run as local processes."""

import json
import re
import shutil
import subprocess
import sys
import tomllib
from contextlib import ExitStack

import numpy as np
import pytest

import gradwire
from tests.support import stores
from tests.support.paths import ROOT
from tests.support.processes import GRADWIRE, Process, environment, eventually, free_port

KEY = "a key for this test"
needs_compose = pytest.mark.skipif(not shutil.which("docker-compose"), reason="needs docker-compose")


def configure(**variables):
    arguments = [
        "docker-compose",
        "--env-file",
        "/dev/null",
        "--profile",
        "*",
        "config",
        "--format",
        "json",
    ]
    return subprocess.run(arguments, cwd=ROOT, env=environment(**variables), capture_output=True, text=True)


@pytest.fixture(scope="module")
def services():
    done = configure(GRADWIRE_API_KEY=KEY)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["services"]


@needs_compose
def test_only_the_api_is_published_and_it_needs_a_key(services):
    published = [
        (name, port["host_ip"]) for name, found in services.items() for port in found.get("ports", [])
    ]
    assert published == [("api", "127.0.0.1")]
    assert [volume["target"] for volume in services["redis"]["volumes"]] == ["/data"]
    assert re.search(r":\d+\.\d+\.\d+", services["redis"]["image"])
    assert [name for name, found in services.items() if found.get("profiles") == ["gpu"]] == ["gpu-worker"]
    for without in ({}, {"GRADWIRE_API_KEY": ""}):
        refusal = configure(**without)
        assert refusal.returncode and "GRADWIRE_API_KEY" in refusal.stderr


@needs_compose
@pytest.mark.parametrize("store", ["redis", "s3://blobs/gradwire"])
def test_its_commands_make_a_healthy_fleet(store, tmp_path):
    services = json.loads(configure(GRADWIRE_API_KEY=KEY, GRADWIRE_BLOBS=store).stdout)["services"]
    redis_port = free_port()
    api_port = free_port()
    s3_port = free_port()
    started = []
    programs = {
        "gradwire": GRADWIRE,
        "python": [sys.executable],
        "redis-cli": ["redis-cli", "-p", f"{redis_port}"],
    }

    def local(text):
        on_loopback = text.replace("redis:6379", f"127.0.0.1:{redis_port}").replace("0.0.0.0", "127.0.0.1")
        return on_loopback.replace("8750", str(api_port)).replace("s3:8333", f"127.0.0.1:{s3_port}")

    def variables(name):
        return {key: local(value) for key, value in services[name].get("environment", {}).items()}

    def start(name, log, before=GRADWIRE, after=(), says="durability  disk"):
        process = Process([*before, *services[name]["command"], *after], tmp_path / log, variables(name))
        started.append(stack.enter_context(process))
        eventually(lambda: says in process.output(), what=f"the start of {name}")

    def healthy(name):
        _, program, *rest = services[name]["healthcheck"]["test"]
        env = environment(no_proxy="*", **variables(name))
        return not subprocess.run(
            [*programs[program], *map(local, rest)], env=env, capture_output=True
        ).returncode

    with ExitStack() as stack:
        if store != "redis":
            stores.require_weed()
            flags = stores.on_loopback(tmp_path / "s3") | {"s3.port": s3_port}
            start(
                "s3", "s3.log", [stores.WEED], [f"-{name}={value}" for name, value in flags.items()], "S3 API"
            )
            stack.callback(started[-1].kill)  # Its own shutdown takes many seconds.
        assert not healthy("redis")
        start(
            "redis",
            "redis.log",
            [],
            ["--bind", "127.0.0.1", "--port", redis_port, "--dir", tmp_path],
            "Ready",
        )
        assert healthy("redis")
        start("api", "api.log")
        assert not (healthy("api") or healthy("worker"))
        for log in ("one.log", "two.log"):
            start("worker", log)
        assert healthy("api") and healthy("worker")

        with gradwire.Client(f"127.0.0.1:{api_port}", api_key=KEY) as client:
            ones = {"w": np.ones(200_000)}
            session = client.create("s", optimizer={"name": "sgd", "lr": 0.5}, parameters=ones)
            assert (session.step(ones)["w"] == 0.5).all()
            assert client.storage()["blobs"] == store.partition(":")[0]
            assert len(client.workers()) == 2
        stranger = gradwire.Client(f"127.0.0.1:{api_port}", api_key="other")
        with stranger, pytest.raises(gradwire.errors.Unauthorized):
            stranger.workers()


def test_the_image_is_pinned_runs_unprivileged_and_gets_what_the_wheel_needs():
    dockerfile = (ROOT / "Dockerfile").read_text()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert re.search(r"^FROM python:\d+\.\d+\.\d+-", dockerfile, re.MULTILINE)
    assert int(re.findall(r"^USER (\d+)", dockerfile, re.MULTILINE)[-1]) > 0
    extras = re.findall(r"EXTRA[=:] ?(\w+)", dockerfile + (ROOT / "docker-compose.yml").read_text())
    assert {"server", "cuda12"} <= {*extras, "privacy"} <= project["project"]["optional-dependencies"].keys()
    sent = {line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")}
    packages = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    assert sent == {"pyproject.toml", project["project"]["readme"], *packages}
