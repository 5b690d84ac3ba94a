"""Runs every benchmark, one at a time, and draws the chart. It takes about 35 minutes."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import chart

ROOT = Path(__file__).parents[1]
MODULES = ("steps", "interfaces", "adapters", "remote", "features", "kernels", "federated")


def main():
    with tempfile.NamedTemporaryFile("r") as rows:
        for module in MODULES:
            python = ROOT / ".venv-flower/bin/python" if module == "federated" else sys.executable
            print(f"\n# {module}", flush=True)
            environment = os.environ | {"BENCHMARK_ROWS": rows.name}
            subprocess.run([python, "-m", f"benchmarks.{module}"], cwd=ROOT, env=environment, check=True)
        chart.draw([json.loads(line) for line in rows], ROOT / "docs/images/performance.png")


main()
