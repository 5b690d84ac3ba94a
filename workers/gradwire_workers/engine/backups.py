"""Joins a session's rows in Redis to its backup, and gives a new session the rows that it starts with."""

import msgspec

from gradwire_workers.commands import backup
from gradwire_workers.commands.decision import Decision
from gradwire_workers.commands.messages import Reply
from gradwire_workers.engine.compute import Compute
from gradwire_workers.engine.resident import Resident
from gradwire_workers.redis.link import Link
from gradwire_workers.store import journal, rows
from gradwire_workers.store.records import Receipt, decode_receipt, encode
from gradwire_workers.store.rows import Rows


async def export(link: Link, compute: Compute, name: str, resident: Resident) -> Reply:
    """The caller holds the session's turn."""
    found = await rows.read(link, name)
    await journal.confirm(link, name, resident.head)  # Then no write came between those rows and the arrays.
    session = resident.session
    if backup.leaves_out_round(session):
        found.receipts = [
            row for row in found.receipts if not _joined_round(decode_receipt(row[1]), session.version)
        ]
    body = await compute.call(resident.footprint, backup.export, session, resident.arrays, encode(found))
    return Reply(200, {}, body)


def start_with_rows(write: journal.Write, replaced: Resident | None, decision: Decision) -> None:
    """A new session has its backup's rows, and those receipts of the one that it replaces that must last."""
    write.restores = decision.backed_up_rows is not None
    first = msgspec.msgpack.decode(decision.backed_up_rows, type=Rows) if decision.backed_up_rows else Rows()
    receipts = {key.decode(): decode_receipt(receipt) for key, receipt in first.receipts}
    for key, receipt in replaced.lasting_receipts().items() if replaced else ():
        if key not in receipts or receipt.sequence > receipts[key].sequence:
            receipts[key] = receipt
    oldest_first = sorted(receipts.items(), key=lambda item: item[1].time)
    first.receipts = [(key.encode(), encode(receipt)) for key, receipt in oldest_first]
    write.rows = first


def _joined_round(receipt: Receipt, version: int) -> bool:
    """Whether it is for a contribution to the round at this version."""
    return "received" in receipt.outcome and receipt.outcome["applied_version"] == version
