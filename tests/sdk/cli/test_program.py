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


def modules_loaded_by(text, *arguments):
    listing = "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr))"
    done = python(f"{listing}; {text}", *arguments)
    assert done.returncode == 0, done.stderr
    return set(done.stderr.splitlines()[-1].split())


def test_help_loads_no_numpy():
    loaded = modules_loaded_by("import gradwire.__main__", "--help")
    assert "gradwire.cli.looking" in loaded
    assert "numpy" not in loaded


def test_the_sdk_loads_no_server_package_and_no_framework():
    loaded = modules_loaded_by("from gradwire import *")
    assert "gradwire._local" in loaded
    frameworks = {"typer", "pydantic", "cupy", "torch", "jax"}
    assert not loaded & {*SERVER_ONLY, *frameworks, "gradwire_service", "gradwire_workers"}


@pytest.mark.parametrize(
    "command", ["ls", "show {}", "history {}", "set {} lr=1", "keep {} best", "token {} a", "rm -y {}"]
)
def test_a_command_that_moves_no_tensor_loads_only_what_it_needs(server, session, command):
    arguments = [*command.format(session.name).split(), "--url", server.url]
    without_tls = "import ssl; ssl.SSLContext.__new__ = None"
    loaded = modules_loaded_by(f"{without_tls}; import gradwire.__main__", *arguments)
    assert "gradwire.client" in loaded
    assert not loaded & {"numpy", "ml_dtypes", "yaml", "cryptography", "asyncio", "httpcore"}
    assert not loaded & {"gradwire_service", "gradwire_workers", "gradwire.cli.backups"}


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


def test_only_a_missing_session_brings_the_advice_to_create_one(run, server, session):
    assert run("forget", "no-such-session", "best").refused(3, "gradwire create")
    assert run("backup", "saved", "no-such-session").refused(3, "gradwire create")
    assert run("forget", session.name, "best").refused(3, "no label")
    assert run("show", session.name, "--url", f"{server.url}/v1").refused(3, "no route")
