import subprocess
import sys
import tomllib

import pytest

import gradwire
from tests.support.paths import ROOT
from tests.support.processes import environment, free_port

SERVER_ONLY = ["fastapi", "starlette", "uvicorn", "uvloop", "redis", "numba", "psutil", "orjson", "xxhash"]


def python(text, *arguments):
    command = [sys.executable, "-c", text, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=environment())


def without_the_server(text, *arguments):
    """As if only the SDK were installed."""
    return python(f"import sys; sys.modules.update(dict.fromkeys({SERVER_ONLY})); {text}", *arguments)


def test_version(run):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert run("--version").out == f"gradwire {project['version']}\n"


def test_help_lists_every_command_without_the_server():
    shown = without_the_server("import gradwire.__main__", "--help")
    assert shown.returncode == 0, shown.stderr
    commands = "serve worker demo ls show history workers create set fork rm export import token"
    assert {*commands.split()} <= {line.strip("│| ").split(" ")[0] for line in shown.stdout.splitlines()}


def test_help_and_the_sdk_load_only_what_they_need():
    listing = "import atexit, sys; atexit.register(lambda: print(*sys.modules))"
    loaded = set(python(f"{listing}; import gradwire.__main__", "--help").stdout.split())
    assert ("gradwire.cli" in loaded, "numpy" in loaded) == (True, False)
    loaded = set(python(f"{listing}; from gradwire import *").stdout.split())
    assert "gradwire._local" in loaded
    assert not loaded & {*SERVER_ONLY, "typer", "pydantic", "torch", "jax", "gradwire_workers"}


def test_every_error_is_public():
    errors = {
        name
        for name, value in vars(gradwire.errors).items()
        if isinstance(value, type) and issubclass(value, gradwire.Error)
    }
    assert errors <= {*gradwire.__all__} <= {*dir(gradwire)}
    assert not hasattr(gradwire, "Clients")


@pytest.mark.parametrize(
    "arguments", [["serve", "--port", "0"], ["worker", "--redis-url", "unix:///nowhere"]]
)
def test_the_server_says_how_to_install_it(arguments):
    shown = without_the_server("import gradwire.__main__", *arguments)
    assert (shown.returncode, shown.stderr.count("\n")) == (1, 1), shown.stderr
    assert "pip install '.[server]'" in shown.stderr


def test_failures_are_one_line_with_their_own_status(run, monkeypatch):
    assert run("lss").refused(2, "No such command 'lss'")
    assert run("show").refused(2, "gradwire show --help")
    assert run("ls", "--url", "ftp://127.0.0.1").refused(1, "address")
    assert run("show", "no-such-session").refused(3, "gradwire create")
    monkeypatch.setattr("gradwire._plans._FIRST_CONTACT_S", 0)
    assert run("ls", "--url", f"127.0.0.1:{free_port()}").refused(6, "gradwire serve")


def test_a_command_that_moves_no_tensor_does_not_wait_for_ml_dtypes(server):
    command = [sys.executable, "-X", "importtime", "-m", "gradwire", "ls", "--url", server.url]
    imported = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    assert ("gradwire._calls" in imported, "ml_dtypes" in imported) == (True, False)
