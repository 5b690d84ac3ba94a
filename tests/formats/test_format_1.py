"""What format 1 stored opens whole, and goes on as a run that was never stored does."""

import tarfile
import zlib
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16

from tests.formats import recipes
from tests.formats.dumps import serving
from tests.support import stores
from tests.support.processes import Server

HERE = Path(__file__).parent


@pytest.fixture(scope="module", params=["redis", "folder"])
def upgraded(tmp_path_factory, request):
    folder = tmp_path_factory.mktemp("format-1")
    blobs = stores.address(request.param, folder, request)
    with (
        serving(HERE / "redis-1.json", folder, "--blobs", blobs) as server,
        server.client() as client,
    ):
        yield client


@pytest.mark.parametrize("source", ["checkpoint", "redis"])
def test_a_stored_session_goes_on(upgraded, source):
    if source == "checkpoint":
        stored = upgraded.restore("restored", HERE / "checkpoint-1.safetensors")
    else:
        stored = upgraded.session("rules")
        assert recipes.step(stored, 3).replayed
        assert [record["metrics"] for record in stored.history(after=0)] == [{"loss": k} for k in range(4)]
    unbroken = recipes.create(upgraded, f"unbroken-{source}")
    for k in range(5):
        recipes.step(unbroken, k)

    assert recipes.step(stored, 4).version == 5

    found, rates = stored.parameters(dtype="float64"), sum(0.5**k for k in range(5))
    assert found["wide"].tolist() == [-rates] * recipes.WIDE
    assert found["half"].tolist() == [1 - rates * 2**-10] * 2
    assert (found["count"], stored.parameters()["half"].dtype) == (7, bfloat16)
    for name, expected in unbroken.parameters(dtype="float64").items():
        np.testing.assert_allclose(found[name], expected, rtol=1e-12, err_msg=name)


@pytest.mark.parametrize(("aggregator", "expected"), [("mean", 4), ("median", 2)])
def test_an_open_round_goes_on(upgraded, aggregator, expected):
    assert [session["name"] for session in upgraded.sessions(search=aggregator)] == [aggregator]
    shared = upgraded.session(aggregator)
    shared.submit(parameters={"w": [9]}, client="c", base_version=0)
    assert shared.parameters() == {"w": pytest.approx([expected])}


def test_the_data_folder_of_a_server_that_was_killed_goes_on(tmp_path):
    with tarfile.open(HERE / "folder-1.tar.gz") as archive:
        archive.extractall(tmp_path / "data", filter="data")
    with Server(tmp_path) as server, server.client() as client:
        for version in (6, 7):
            assert set(recipes.step_large(client.session("large"))["w"]) == {-version}
            server.kill()
            server.start()
        assert len(client.session("large").history()) == 8


def test_logged_steps_with_noise_replay_with_the_generator_that_made_them(tmp_path):
    expected = np.zeros(5)
    for k, sigma in enumerate((2, 1)):
        bits = np.random.PCG64([recipes.NOISE["seed"], k, zlib.crc32(b"w"), zlib.adler32(b"w")])
        expected -= np.random.RandomState(bits).normal(0, sigma, 5)
    with serving(HERE / "noise-1.json", tmp_path) as server, server.client() as client:
        assert client.session("noisy").parameters()["w"].tolist() == expected.tolist()
