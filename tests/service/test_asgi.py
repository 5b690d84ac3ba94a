"""The app with no uvicorn under it."""

import asyncio
import subprocess
import sys

import httpx
import numpy as np
import pytest

import gradwire
from gradwire_service.asgi import Config, Options, open_app
from tests.support.fleets import synchronously
from tests.support.processes import Process, Redis, environment, free_port


@pytest.fixture
def redis(tmp_path):
    with Redis(tmp_path / "redis") as running:
        yield running


@synchronously
async def test_it_runs_under_httpx_s_transport(redis):
    size = 100_000
    url = "/v1/sessions/a%2Fb"
    async with (
        open_app(Config(), Options(redis.url, device="numpy")) as app,
        httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost") as http,
    ):
        created = await http.put(
            url, json={"optimizer": {"name": "sgd", "lr": 1}, "parameters": {"w": [0] * size}}
        )
        assert (created.status_code, created.json()["name"]) == (201, "a/b")
        waiting = asyncio.ensure_future(http.get(f"{url}/parameters?after=0"))
        await http.post(f"{url}/step", json={"gradients": {"w": [-2] * size}})
        assert (await waiting).json()["parameters"]["w"] == [2] * size
        for length in ("9", "99"):
            lying = await http.post(
                f"{url}/step", content=b'{"gradients": {}}', headers={"Content-Length": length}
            )
            assert lying.json()["code"] == "unreadable"
        assert (await http.get("/nowhere")).json()["code"] == "not_found"


class Hypercorn(Process):
    def ready(self):
        return "Running on" in self.output()


def test_it_runs_under_another_server(redis, tmp_path):
    address = f"127.0.0.1:{free_port()}"
    command = [
        sys.executable,
        "-m",
        "hypercorn",
        "--workers",
        "0",
        "--bind",
        address,
        "gradwire_service.asgi:app",
    ]
    env = {"GRADWIRE_REDIS_URL": redis.url, "GRADWIRE_DEVICE": "numpy"}
    keyless = subprocess.run(command, env=environment(**env), capture_output=True, text=True, timeout=60)
    assert "set GRADWIRE_API_KEY" in keyless.stderr

    with (
        Hypercorn(command, tmp_path / "log", {**env, "GRADWIRE_API_KEY": "secret"}),
        gradwire.Client(address, api_key="secret") as client,
    ):
        ones = {"w": np.ones(1 << 20, np.float32)}
        session = client.create("a/b", parameters=ones, federation={"quorum": 1})
        assert next(session.rounds("site")).submit({"w": 3 * ones["w"]})
        assert (session.parameters(after=0)["w"] == 3).all()
        with pytest.raises(gradwire.Unauthorized):
            gradwire.Client(address, api_key="wrong").sessions()
