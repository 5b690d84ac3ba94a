"""Joins a session's rows and kept versions to its backup, and gives them to a restored session."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import msgspec

from gradwire_workers.commands import backup
from gradwire_workers.commands.decision import Decision
from gradwire_workers.commands.messages import Command, Reply
from gradwire_workers.engine.compute import Compute
from gradwire_workers.engine.past import Past
from gradwire_workers.engine.resident import Resident
from gradwire_workers.redis.link import Link
from gradwire_workers.session.state import Session
from gradwire_workers.store import journal, rows
from gradwire_workers.store.blobs.payload import Payload
from gradwire_workers.store.blobs.stores import Blobs
from gradwire_workers.store.records import Receipt, Record, Segment, decode_receipt, encode
from gradwire_workers.store.rows import Rows


async def export(link: Link, compute: Compute, past: Past, command: Command, resident: Resident) -> Reply:
    """The caller holds the session's turn."""
    name = command.session
    session = backup.chosen_part(resident.session, backup.Choice.parse(command.fields))
    versions = await past.snapshots(name, session)
    found = await rows.read(link, name)
    await journal.confirm(link, name, resident.head)  # Then no write came between those rows and the arrays.
    if backup.leaves_out_round(session):
        found.receipts = [
            row for row in found.receipts if not _joined_round(decode_receipt(row[1]), session.version)
        ]
    weight = resident.footprint * (1 + len(versions))
    body = await compute.call(weight, backup.export, session, resident.arrays, encode(found), versions)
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


@asynccontextmanager
async def staged_versions(
    blobs: Blobs, name: str, write: journal.Write, decision: Decision
) -> AsyncIterator[None]:
    """Around the commit of a restored session, whose kept versions it uploads and puts into `write`."""
    payloads = []
    past = []
    try:
        for entry, body in decision.backed_up_versions:
            payloads.append(Payload(blobs, name, body))
            blob = await payloads[-1].stage()
            past.append((Segment(entry.after(Session()).version, blob.size, "single"), Record(entry, blob)))
        write.past = past
        yield
        for payload in payloads:
            payload.is_adopted = True
    finally:
        for payload in payloads:
            payload.release()


def _joined_round(receipt: Receipt, version: int) -> bool:
    """Whether it is for a contribution to the round at this version."""
    return "received" in receipt.outcome and receipt.outcome["applied_version"] == version
