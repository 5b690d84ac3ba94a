"""A session in a worker's memory. It is only ever a cache of what Redis holds."""

import asyncio
from collections import OrderedDict
from dataclasses import dataclass, field

from msgspec.structs import replace

from gradwire_workers.engine.log_size import LogSize
from gradwire_workers.session.arrays import Arrays
from gradwire_workers.session.state import Session
from gradwire_workers.store.journal import RECEIPT_S, Write
from gradwire_workers.store.records import Receipt, decode_receipt

_RECEIPTS_KEPT = 1000


@dataclass(slots=True, eq=False)
class Resident:
    session: Session
    arrays: Arrays
    head: str = ""
    position: int = 0
    receipts: OrderedDict[str, Receipt] = field(default_factory=OrderedDict)  # oldest first
    footprint: int = 0
    log: LogSize = field(default_factory=LogSize)
    logging_since: float = 0.0  # when the oldest entry after the last snapshot was written, or 0 if none was
    deadline: float = 0.0  # its entry among the fleet's deadlines, or 0
    dirty: bool = False  # the arrays hold a write that is not committed
    snapshot_queued: bool = False
    installing: asyncio.Task[None] | None = None

    def advance(self, session: Session, write: Write, footprint: int) -> None:
        """Takes note of a committed write."""
        self.session = session
        self.head = write.head
        self.position = write.position
        self.footprint = footprint
        self.logging_since = self.logging_since or write.receipt.time
        self.deadline = write.fields.get("deadline", self.deadline)
        self.dirty = False
        if write.rows:
            self.receipts.update(
                (key.decode(), decode_receipt(packed)) for key, packed in write.rows.receipts
            )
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
