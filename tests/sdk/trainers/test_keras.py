import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(("backend", "optimizer"), [("jax", "adamw"), ("torch", "rmsprop")])
def test_fit_gives_keras_own_numbers_and_resumes_from_its_last_epoch(name, backend, optimizer):
    """A process has one backend, so each runs in its own."""
    script = Path(__file__).with_name("keras_script.py")
    environment = os.environ | {"KERAS_BACKEND": backend}
    done = subprocess.run(
        [sys.executable, script, name, optimizer], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    gaps = json.loads(done.stdout.splitlines()[-1])
    assert gaps["to_keras"] < 1e-5
    assert gaps["losses"] < 1e-5
    assert (gaps["to_unbroken"], gaps["epochs_left"]) == (0, 2)
    assert "Other callbacks start afresh" in done.stderr
