import re
import subprocess
import sys

import pytest

from tests.support.paths import ROOT
from tests.support.processes import environment


def test_the_example_learns_and_only_the_median_survives_bad_clients(server, tmp_path):
    pytest.importorskip("sklearn")
    pytest.importorskip("matplotlib")
    script = ROOT / "examples" / "federated.py"
    plot = tmp_path / "plot.png"
    printed = subprocess.check_output(
        [sys.executable, script, plot], env=environment(GRADWIRE_URL=server.url), text=True
    )
    accuracy = {label: float(value) for label, value in re.findall(r"(\w+): ([\d.]+)%", printed)}
    assert accuracy.pop("mean") < 50, printed
    assert len(accuracy) == 4
    assert min(accuracy.values()) > 80, printed
    assert plot.read_bytes().startswith(b"\x89PNG")
