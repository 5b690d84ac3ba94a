"""Compiled loops are kept on disk."""

import subprocess
import sys

from tests.support.processes import environment

# It prints the sum of squares of 0 to 9 in two dtypes, and how many loops came from the cache.
PROGRAM = """
import numpy as np
from gradwire_workers.backends import select
from gradwire_workers.backends.cpu import numba_cache

backend = select("numba", wait=True)
sums = [backend.sum_squares([np.arange(10, dtype=dtype)])[0] for dtype in ("f4", "f8")]
print(*sums, sum(sum(each.stats.cache_hits.values()) for each in numba_cache._alive))
"""


def test_a_second_process_loads_what_the_first_compiled_and_a_cut_file_does_no_harm(tmp_path):
    def run():
        env = environment(NUMBA_CACHE_DIR=str(tmp_path))
        return subprocess.check_output([sys.executable, "-c", PROGRAM], env=env, text=True).split()

    assert [run(), run()] == [["285.0", "285.0", "0"], ["285.0", "285.0", "2"]]
    for file in tmp_path.rglob("*.nbc"):
        file.write_bytes(file.read_bytes()[:100])
    assert run() == ["285.0", "285.0", "0"]
