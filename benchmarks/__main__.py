"""Runs every benchmark, one at a time, and draws the chart. It takes about 80 minutes."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import chart
from gradwire_workers.backends import select

ROOT = Path(__file__).parents[1]
MODULES = (
    "steps",
    "storage",
    "versions",
    "interfaces",
    "adapters",
    "remote",
    "typescript",
    "features",
    "surroundings",
    "kernels numba",
    "beyond_torch",
    "consortium",
    "dashboard",
    "federated",
    "secure",
)
BESIDE_FLOWER = ("federated", "secure")
ON_A_GPU = ("kernels cuda", "devices")


def main():
    with tempfile.NamedTemporaryFile("r") as rows:
        for module in MODULES + (ON_A_GPU if select("auto").name.startswith("cuda") else ()):
            python = ROOT / ".venv-flower/bin/python" if module in BESIDE_FLOWER else sys.executable
            print(f"\n# {module}", flush=True)
            environment = os.environ | {"BENCHMARK_ROWS": rows.name}
            subprocess.run(
                [python, "-m", *f"benchmarks.{module}".split()], cwd=ROOT, env=environment, check=True
            )
        chart.draw([json.loads(line) for line in rows], ROOT / "docs/images/performance.png")


main()
