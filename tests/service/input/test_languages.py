"""The examples in other languages, and a client that is generated from the OpenAPI document."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support.paths import ROOT
from tests.support.processes import environment

EXAMPLES = ROOT / "examples"
X = [10, 8, 13, 9, 11, 14, 6, 4, 12, 7, 5]
Y = [8.04, 6.95, 7.58, 8.81, 8.33, 9.96, 7.24, 4.26, 10.84, 4.82, 5.68]


def needs(*programs):
    return pytest.mark.skipif(not all(map(shutil.which, programs)), reason=f"needs {' and '.join(programs)}")


def run(server, *command, **options):
    done = subprocess.run(
        command,
        env=environment(GRADWIRE_URL=server.url),
        capture_output=True,
        text=True,
        timeout=240,
        **options,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    "command",
    [
        pytest.param(["sh", "fit.sh"], marks=needs("curl", "jq"), id="curl"),
        pytest.param(["node", "fit.mjs"], marks=needs("node"), id="node"),
        pytest.param(["node", "fit.mjs", "binary"], marks=needs("node"), id="node binary"),
    ],
)
def test_an_example_finds_the_least_squares_line(server, command):
    slope, intercept = np.polyfit(X, Y, 1)
    found = json.loads(run(server, *command, cwd=EXAMPLES))
    assert found == pytest.approx({"intercept": intercept, "slope": slope}, abs=1e-4)


@needs("Rscript")
def test_the_r_example_agrees_with_glm(server):
    if subprocess.run(["Rscript", "-e", "library(curl); library(jsonlite)"], capture_output=True).returncode:
        pytest.skip("needs R's packages curl and jsonlite")
    found = json.loads(run(server, "Rscript", "fit.R", cwd=EXAMPLES))
    assert found["gradwire"] == pytest.approx(found["glm"], abs=1e-5)


USE_THE_CLIENT = """
import os
from openapi_client import ApiClient, Configuration, DefaultApi, SettingsRequest, StepRequest

api = DefaultApi(ApiClient(Configuration(os.environ["GRADWIRE_URL"])))
settings = SettingsRequest.from_dict({"optimizer": {"name": "sgd", "lr": 0.5}, "parameters": {"w": [[1, 2]]}})
assert api.create_session("generated", settings).version == 0
stepped = api.step("generated", StepRequest.from_dict({"gradients": {"w": [[2, 2]]}}))
print(stepped.version, stepped.to_dict()["parameters"])
"""


@needs("java")
def test_a_client_from_openapi_generator_completes_a_step(server, http, tmp_path):
    (jar,) = Path(pytest.importorskip("openapi_generator_cli").__file__).parent.glob("*.jar")
    (tmp_path / "openapi.json").write_bytes(http.get("/openapi.json").content)
    flags = "generate -i openapi.json -g python --additional-properties generateSourceCodeOnly=true"
    run(server, "java", "-XX:TieredStopAtLevel=1", "-jar", jar, *flags.split(), cwd=tmp_path)
    assert run(server, sys.executable, "-c", USE_THE_CLIENT, cwd=tmp_path) == "1 {'w': [[0.0, 1.0]]}\n"
