"""How long a session's log may grow before a snapshot replaces it."""

from dataclasses import dataclass

from gradwire_workers.store.blobs.base import IN_REDIS, Blob

_ENTRY_COST_BYTES = 256 << 10  # Replaying any entry takes about as long as loading this much.
_LEAST_ENTRY_COST_BYTES = 8 << 10
_LEAST_LOG_BYTES = 1 << 20
# A worker's sessions share this much log beyond their own limits, which spares small ones most snapshots.
LOG_ALLOWANCE_BYTES = 16 << 20

# In Redis the log is bounded by memory: with an upload and two snapshots, this keeps it under six states.
_STATES_IN_REDIS = 3.7
# On a disk it is bounded by the time of a replay.
_STATES_OUTSIDE = 8
_MOST_BYTES_OUTSIDE = 8 << 30


@dataclass(slots=True)
class LogSize:
    """The weight of the entries since the last snapshot, their bodies' bytes, and those that are in Redis."""

    cost: int = 0
    size: int = 0
    in_redis: int = 0

    def add(self, blob: Blob | None, footprint: int) -> int:
        """Counts an entry, and returns its weight. That of a small one bounds the time of a replay."""
        size = blob.size if blob else 0
        cost = max(min(footprint // 512, _ENTRY_COST_BYTES), _LEAST_ENTRY_COST_BYTES + size)
        self.cost += cost
        self.size += size
        if blob and blob.store == IN_REDIS:
            self.in_redis += size
        return cost

    def subtract(self, trimmed: LogSize) -> None:
        self.cost -= trimmed.cost
        self.size -= trimmed.size
        self.in_redis -= trimmed.in_redis


def limit(footprint: int, in_redis: bool) -> float:
    """The log's limit, for a session whose snapshots are in Redis or outside it."""
    if in_redis:
        return _STATES_IN_REDIS * footprint
    return max(_STATES_IN_REDIS * footprint, min(_STATES_OUTSIDE * footprint, _MOST_BYTES_OUTSIDE))


def is_snapshot_due(cost: int, entry_cost: int, footprint: int, allowance: int, in_redis: bool) -> bool:
    # The margin lets small entries, such as sparse steps, go on while the snapshot is staged.
    margin = max(2 * entry_cost, footprint // 10)
    return cost + margin > max(limit(footprint, in_redis), allowance, _LEAST_LOG_BYTES)


def must_wait_for_snapshot(cost: int, entry_bytes: int, footprint: int, in_redis: bool) -> bool:
    # Outside Redis a snapshot is written between the steps, which may go on for a while.
    most = limit(footprint, in_redis) + (0 if in_redis else 4 * footprint)
    return cost + 2 * entry_bytes > max(most, LOG_ALLOWANCE_BYTES) + 4 * _LEAST_LOG_BYTES
