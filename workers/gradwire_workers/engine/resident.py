"""A session in a worker's memory. It is only ever a cache of what Redis holds."""

import asyncio
from collections import OrderedDict
from dataclasses import dataclass, field

from msgspec.structs import replace

from gradwire_workers.session.arrays import Arrays
from gradwire_workers.session.state import Session
from gradwire_workers.store.blobs.base import Blob
from gradwire_workers.store.journal import RECEIPT_S, Write
from gradwire_workers.store.records import Receipt

_RECEIPTS_KEPT = 1000
_ENTRY_COST_BYTES = 256 << 10  # replaying any entry takes about as long as loading this much
_LEAST_ENTRY_COST_BYTES = 8 << 10
_LEAST_LOG_BYTES = 1 << 20
_LOG_STATES = 3.7  # with an upload; beside two snapshots, that keeps Redis under six times the state
LOG_ALLOWANCE_BYTES = 16 << 20  # shared by a worker's sessions: it spares small ones most snapshots


def log_cost(blob: Blob | None, footprint: int) -> int:
    """An entry's weight towards the next snapshot. That of a small one bounds the time of a replay."""
    least = max(_LEAST_ENTRY_COST_BYTES, min(footprint // 512, _ENTRY_COST_BYTES))
    return max(least, _LEAST_ENTRY_COST_BYTES + (blob.size if blob else 0))


@dataclass(slots=True, eq=False)
class Resident:
    session: Session
    arrays: Arrays
    head: str = ""
    position: int = 0
    receipts: OrderedDict[str, Receipt] = field(default_factory=OrderedDict)  # oldest first
    footprint: int = 0
    log_bytes: int = 0
    dirty: bool = False  # the arrays hold a write that is not committed
    snapshot_queued: bool = False
    installing: asyncio.Task[None] | None = None

    def advance(self, session: Session, write: Write, footprint: int, log_bytes: int) -> None:
        """Takes note of a committed write."""
        self.session = session
        self.head = write.head
        self.position = write.position
        self.footprint = footprint
        self.log_bytes = self.log_bytes + log_bytes
        self.dirty = False
        self.receipts.update(write.inherited)
        for key in write.forget:
            del self.receipts[key]
        if write.key:
            self.receipts[write.key] = write.receipt
            self.receipts.move_to_end(write.key)

    def lasting_receipts(self) -> dict[str, Receipt]:
        """The receipts that outlive a replacement: those of creations, and of keys with a sequence.

        The others are dropped, since a script that starts afresh uses keys such as "step-1" again.
        """
        recent = list(self.receipts.items())[-_RECEIPTS_KEPT:]
        return {
            key: replace(receipt, outcome={**receipt.outcome, "replaced": True})
            for key, receipt in recent
            if receipt.sequence or receipt.status == 201
        }

    def expired_receipts(self, now: float, keep: str) -> list[str]:
        expired: list[str] = []
        surplus = min(len(self.receipts) - _RECEIPTS_KEPT, 100)
        for key, receipt in self.receipts.items():
            if len(expired) >= surplus or receipt.time > now - RECEIPT_S:
                break
            if key != keep:
                expired.append(key)
        return expired

    def snapshot_due(self, entry_bytes: int, allowance_bytes: int) -> bool:
        # The margin lets small entries, such as sparse steps, go on while the snapshot is staged.
        margin = max(2 * entry_bytes, self.footprint // 10)
        return self.log_bytes + margin > max(_LOG_STATES * self.footprint, allowance_bytes, _LEAST_LOG_BYTES)

    def must_wait_for_snapshot(self, entry_bytes: int) -> bool:
        limit = max(_LOG_STATES * self.footprint, LOG_ALLOWANCE_BYTES) + 4 * _LEAST_LOG_BYTES
        return self.log_bytes + 2 * entry_bytes > limit
