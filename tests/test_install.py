"""The package as users get it: installed outside the checkout."""

import subprocess
import sys
import sysconfig

import pytest

from tests.support.paths import ROOT
from tests.support.processes import Server, environment


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_serves(tmp_path, source, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.chdir(tmp_path)
    pip, python = [sys.executable, "-m", "pip", "-q"], tmp_path / "venv" / "bin" / "python"
    if source == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "--no-build-isolation", ROOT], check=True)
    package = next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+{ROOT.as_uri()}"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "venv"], check=True)
    # The dependencies are borrowed. Their folder's own .pth files, which name the checkout, are not read.
    (next(tmp_path.glob("venv/lib/*/site-packages")) / "borrowed.pth").write_text(
        sysconfig.get_path("purelib")
    )
    install = ["install", "--no-deps", "--no-build-isolation", "--ignore-installed", package]
    subprocess.run([python, *pip[1:], *install], check=True)

    where = "import gradwire, gradwire_service, gradwire_workers as w; print(gradwire.__file__, w.__file__)"
    assert (
        subprocess.check_output([python, "-c", where], text=True, env=environment()).count(str(tmp_path)) == 2
    )
    with Server(tmp_path, program=[python.with_name("gradwire")]) as server, server.client() as client:
        session = client.create("first", optimizer={"name": "sgd", "lr": 1}, parameters={"w": 3})
        assert session.step({"w": 1}) == {"w": 2}
        with server.http() as http:
            assert [http.get(page).status_code for page in ("/", "/docs", "/openapi.json")] == [200] * 3
