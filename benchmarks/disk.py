"""The disk's own speed, and what a folder takes on it."""

import mmap
import os
import tempfile
from contextlib import suppress

from benchmarks.timing import timed


def write_time(size):
    """The time to overwrite a file of this size with O_DIRECT, and sync it: the disk at its best."""
    with tempfile.TemporaryDirectory() as folder, mmap.mmap(-1, -(-size // 4096) * 4096) as data:
        data.write(os.urandom(len(data)))
        file = os.open(f"{folder}/file", os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
        try:
            return timed(lambda: (os.pwrite(file, data, 0), os.fdatasync(file)), 2, least=5, warm_s=0)
        finally:
            os.close(file)


def used_bytes(folder):
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                total += os.stat(f"{parent}/{name}").st_blocks * 512
    return total
