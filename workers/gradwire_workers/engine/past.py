"""Rebuilds kept versions from the store. It needs neither the cache nor the session's turn."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence

from gradwire.dtypes import Tensor
from gradwire.errors import Damaged
from gradwire_workers.commands import verbs, versions
from gradwire_workers.commands.federated import budget
from gradwire_workers.commands.footprint import footprint
from gradwire_workers.commands.messages import Command, Reply
from gradwire_workers.engine import loader
from gradwire_workers.engine.compute import Compute
from gradwire_workers.runtime.schema import quoted
from gradwire_workers.session import kept
from gradwire_workers.session.arrays import MODEL, Arrays
from gradwire_workers.session.entry import Entry, snapshot
from gradwire_workers.session.state import Session
from gradwire_workers.store import journal, past
from gradwire_workers.store.blobs.base import Unreadable
from gradwire_workers.store.blobs.stores import Blobs
from gradwire_workers.store.records import Record, Segment


class Past:
    """A method raises `HeadMoved` if a snapshot or a split has moved what it was reading."""

    def __init__(self, blobs: Blobs, compute: Compute) -> None:
        self._blobs = blobs
        self._link = blobs.link
        self._compute = compute
        self._copies = asyncio.Semaphore(2)  # Each takes as much memory as its session.

    async def answer(self, command: Command) -> Reply:
        """Serves a read of `command.version`."""
        async with self._copies:
            log = await self._log(command.session)
            present, _ = await loader.metadata(self._compute, log)
            version = versions.kept_number(present, command.version, time.time())
            session, arrays = await self._rebuild(command.session, present.id, log, version)
            session = budget.as_of_now(session, present)
            request = verbs.read_request(command, None, arrays)
            return await self._compute.call(footprint(session), verbs.answer, session, request, {})

    async def recall(self, name: str, session_id: str, version: int) -> tuple[Session, Arrays]:
        async with self._copies:
            return await self._rebuild(name, session_id, await self._log(name), version)

    async def snapshots(self, name: str, session: Session) -> dict[int, tuple[Entry, Tensor]]:
        """Of every kept version. The caller holds the session's turn, so that they stay kept."""
        found: dict[int, tuple[Entry, Tensor]] = {}
        wanted = kept.older(session)
        log = await self._log(name) if wanted else []
        while wanted:
            segment = await self._segment_of(name, session.id, wanted[0])
            here = [version for version in wanted if segment is None or version <= segment.last]
            try:
                records = await past.records(self._link, name, segment) if segment else log
                found |= {version: taken async for version, taken in self.snapshots_in(name, records, here)}
            except Unreadable as error:
                raise await self._explained(name, session.id, wanted[0], segment, error) from None
            wanted = wanted[len(here) :]
        return found

    async def snapshots_in(
        self, name: str, records: Sequence[Record], wanted: Sequence[int]
    ) -> AsyncIterator[tuple[int, tuple[Entry, Tensor]]]:
        async for session, arrays in self._replay(name, records, wanted):
            taken = await self._compute.call(footprint(session), snapshot, kept.alone(session), arrays, MODEL)
            yield session.version, taken

    async def _log(self, name: str) -> list[Record]:
        stored = await journal.load(self._link, name)
        if stored is None:
            raise verbs.missing(name)
        return stored.records

    async def _segment_of(self, name: str, session_id: str, version: int) -> Segment | None:
        """None if the version is still in the log. Read that first, since versions move from it to here."""
        listed = await past.segments(self._link, name, session_id, since=version, most=1)
        return next(iter(listed.segments), None)

    async def _rebuild(
        self, name: str, session_id: str, log: list[Record], version: int
    ) -> tuple[Session, Arrays]:
        segment = await self._segment_of(name, session_id, version)
        try:
            records = await past.records(self._link, name, segment) if segment else log
            (rebuilt,) = [state async for state in self._replay(name, records, [version])]
        except Unreadable as error:
            if segment is None and (await self._log(name))[0] != log[0]:
                raise journal.HeadMoved from None
            raise await self._explained(name, session_id, version, segment, error) from None
        return rebuilt

    async def _explained(
        self, name: str, session_id: str, version: int, segment: Segment | None, error: Unreadable
    ) -> Exception:
        """Something that cannot be read is damage only if the version is still kept, and in that place."""
        present, _ = await loader.metadata(self._compute, await self._log(name))
        is_kept = version == present.version or version in kept.older(present)
        if is_kept and await self._segment_of(name, session_id, version) == segment:
            return Damaged(f"kept version {version} of session {quoted(name)} is damaged ({error})")
        return journal.HeadMoved()

    async def _replay(
        self, name: str, records: Sequence[Record], wanted: Sequence[int]
    ) -> AsyncIterator[tuple[Session, Arrays]]:
        """Each wanted version as it last was. The same arrays go on from one to the next."""
        final, ends = await loader.metadata(self._compute, records)
        session = None
        arrays = Arrays(self._compute.backend)
        done = 0
        for version in wanted:
            if version not in ends:
                raise Unreadable("its records are missing")
            next_records = records[done : ends[version]]
            done = ends[version]
            session = await loader.replay(
                self._blobs, self._compute, name, next_records, arrays, footprint(final), session
            )
            yield session, arrays
