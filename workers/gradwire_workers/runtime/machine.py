"""How much memory this process may count on, and who gets what share of it."""

from pathlib import Path

import psutil

_CGROUP_LIMITS = (
    Path("/sys/fs/cgroup/memory.max"),
    Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"),
)  # v2, v1


def memory_bytes() -> int:
    """The machine's memory, or the container's if that is less."""
    limits = (path.read_text().strip() for path in _CGROUP_LIMITS if path.exists())
    total: int = psutil.virtual_memory().total
    return min([total, *(int(limit) for limit in limits if limit.isdecimal())])


def session_memory(device_bytes: int | None) -> int:
    """For resident sessions. The rest is for bodies and snapshots on their way, and for a local Redis."""
    return memory_bytes() // 4 if device_bytes is None else device_bytes * 2 // 3
