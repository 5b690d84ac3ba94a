"""Frees the segments that hold no kept version, and splits those that cost more than a state a version."""

import asyncio
import bisect
import logging
import time
from contextlib import suppress

from gradwire.errors import Error
from gradwire_workers.commands.footprint import footprint
from gradwire_workers.engine.past import Past
from gradwire_workers.runtime.tasks import Tasks
from gradwire_workers.session import kept
from gradwire_workers.session.state import Session
from gradwire_workers.store import journal, past
from gradwire_workers.store.blobs.base import Unreadable
from gradwire_workers.store.blobs.payload import Payload
from gradwire_workers.store.blobs.stores import Blobs
from gradwire_workers.store.records import Segment

_log = logging.getLogger("gradwire.versions")

# A label that moves with the run, or `keep.last`, soon lets go of a segment, so splitting it would be wasted.
SETTLE_S = 30
_PAUSE_AFTER_FAILURE_S = 10


class Tidier:
    def __init__(self, blobs: Blobs, versions: Past) -> None:
        self._blobs = blobs
        self._link = blobs.link
        self._versions = versions
        self._splitting: set[str] = set()
        self._one_at_a_time = asyncio.Lock()
        self.tasks = Tasks()

    async def tidy(self, name: str, session: Session, head: str) -> None:
        """`session` may be any state that was committed, at `head`. Splitting goes on in the background."""
        listed = await past.segments(self._link, name, session.id)
        older = kept.older(session)
        costly = []
        is_done = True
        start = 0
        for segment in listed.segments:
            if segment.last >= session.version:  # It is newer than what this knows of the session.
                is_done = False
                break
            end = bisect.bisect_right(older, segment.last)
            held = older[start:end]
            start = end
            if not held:
                with suppress(journal.HeadMoved):
                    await self._blobs.release(await past.drop(self._link, name, segment), erase=False)
            elif segment.kind == "federated" or (
                segment.kind == "log" and segment.size > len(held) * footprint(session)
            ):
                is_done = False
                if _has_settled(segment, held, session, listed.updated):
                    costly.append((segment, held))
        if is_done:
            await past.note_tidied(self._link, name, session.id, head, listed)
        elif costly and name not in self._splitting:
            self._splitting.add(name)
            self.tasks.start(self._split_all(name, costly))

    async def _split_all(self, name: str, costly: list[tuple[Segment, list[int]]]) -> None:
        try:
            for segment, held in costly:
                async with self._one_at_a_time:
                    with suppress(journal.HeadMoved):  # Another worker has done it, or the session has gone.
                        await self._split(name, segment, held)
        except (Error, Unreadable, MemoryError) as error:
            _log.warning(
                "kept versions stay in their old log for now", extra={"session": name, "why": str(error)}
            )
            await asyncio.sleep(_PAUSE_AFTER_FAILURE_S)
        finally:
            self._splitting.discard(name)

    async def _split(self, name: str, segment: Segment, held: list[int]) -> None:
        records = await past.records(self._link, name, segment)
        async for version, (entry, body) in self._versions.snapshots_in(name, records, held):
            payload = Payload(self._blobs, name, body, urgent=False)
            try:
                freed = await past.split(
                    self._link, name, segment, version, entry, payload, version == held[-1]
                )
            finally:
                payload.release()
            await self._blobs.release(freed, erase=False)


def _has_settled(segment: Segment, held: list[int], session: Session, updated: float) -> bool:
    if segment.kind == "federated":  # Clients' own updates must not linger.
        return True
    since = updated if kept.is_recent(session, held[-1]) else segment.created
    return time.time() > since + SETTLE_S
