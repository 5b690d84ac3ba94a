"""How much memory this process may count on, and who gets what share of it."""

from pathlib import Path

import psutil

_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


def memory_bytes() -> int:
    """The machine's memory, or the container's if that is less."""
    limit = _CGROUP_LIMIT.read_text().strip() if _CGROUP_LIMIT.exists() else "max"
    total: int = psutil.virtual_memory().total
    return min(total, int(limit)) if limit.isdecimal() else total


def session_memory(device_bytes: int | None) -> int:
    """For resident sessions. The rest is for bodies and snapshots on their way, and for a local Redis."""
    return memory_bytes() // 4 if device_bytes is None else device_bytes * 2 // 3
