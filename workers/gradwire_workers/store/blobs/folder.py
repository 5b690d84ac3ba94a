"""Blobs as files, written to the disk straight from the buffer that a body was received in.

Overwriting an old file takes half as long as making a new one and deleting the old. So freed files wait in
`spare/`, named by their size, and any process claims one by renaming it.
"""

import asyncio
import errno
import mmap
import os
import secrets
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from gradwire import buffers
from gradwire.buffers import PAGE_BYTES
from gradwire.dtypes import Tensor
from gradwire.errors import Error, NoRoom, Unavailable
from gradwire_workers.redis.script import Call
from gradwire_workers.store.blobs.base import Blob, BlobStore, Unreadable, Upload

_LEAST_WRITE_BYTES = 1 << 20
_MOST_WRITE_BYTES = 64 << 20
_PATIENT_WRITE_BYTES = 4 << 20  # A snapshot goes in such pieces, between the writes that requests wait for.
_MOST_PATIENCE_S = 0.05
# Redis's sync waits for whatever the disk has been given. So while small sessions are committing, a blob
# goes in pieces of this size, each synced. That costs a large step a fifth.
_SHARING_WRITE_BYTES = 1 << 20
_SHARING_S = 0.5
SPARES_IDLE_S = 10  # Spares go once none has been made or claimed for this long,
_SPARE_LIFE_S = 60  # and each goes once it is this old.

_sync_data = getattr(os, "fdatasync", os.fsync)


def _padded(size: int) -> int:
    return -(-size // PAGE_BYTES) * PAGE_BYTES


class Folder(BlobStore):
    name = "folder"
    least_bytes = 128 << 10

    def __init__(self, address: str) -> None:
        super().__init__(address)
        self.path = Path(address.removeprefix("folder://")).expanduser().absolute()
        self._spares = self.path / "spare"
        self._urgent = ThreadPoolExecutor(8, "gradwire-files")
        self._patient = ThreadPoolExecutor(4, "gradwire-files-later")
        self._urgent_uploads: set[str] = set()
        with self._translated():
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._spares.mkdir(mode=0o700, exist_ok=True)
            _sync_folder(self.path.parent)
        self._direct = self._direct_flag()

    def upload(self, blob_id: str, data: Tensor, urgent: bool) -> Upload:
        return _FileUpload(self, blob_id, data, urgent)

    async def load(self, blob: Blob) -> Tensor:
        return await self._run(self._urgent, self._read, blob)

    async def remove(self, blob_ids: Sequence[str]) -> None:
        for blob_id in blob_ids:
            await self._run(self._patient, (self.path / blob_id).unlink, True)

    async def recycle(self, blob_ids: Sequence[str]) -> None:
        await self._run(self._patient, self._make_spares, blob_ids)

    async def drop_spares(self, everything: bool) -> None:
        await self._run(self._patient, self._drop_spares, everything)

    async def listing(self) -> dict[str, float]:
        return await self._run(self._patient, self._list)

    async def read_note(self, name: str) -> bytes | None:
        path = self.path / name
        return await self._run(self._patient, lambda: path.read_bytes() if path.exists() else None)

    async def write_note(self, name: str, text: bytes, *, replace: bool) -> None:
        await self._run(self._patient, self._write_note, self.path / name, text, replace)

    def free_bytes(self) -> int:
        with self._translated():
            return shutil.disk_usage(self.path).free

    async def _run[T](self, threads: ThreadPoolExecutor, work: Callable[..., T], *arguments: object) -> T:
        with self._translated():
            return await asyncio.get_running_loop().run_in_executor(threads, work, *arguments)

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise NoRoom("the disk that holds the blobs is full; delete sessions, or free room") from None
            raise Unavailable(f"the blob folder {self.path} cannot be used: {error.strerror}") from None

    def _direct_flag(self) -> int:
        """O_DIRECT, if this system and file system have it."""
        flag = getattr(os, "O_DIRECT", 0)
        probe = self._spares / f"0-{secrets.token_hex(8)}"
        try:
            os.close(os.open(probe, os.O_WRONLY | os.O_CREAT | flag, 0o600))
        except OSError:
            return 0
        finally:
            probe.unlink(missing_ok=True)
        return flag

    def _open_for_writing(self, blob_id: str, data: Tensor) -> int:
        """The new blob's file, which is a spare if one is about as large. Its name is durable already."""
        path = self.path / blob_id
        size = _padded(data.size)
        for spare in os.listdir(self._spares):
            spare_size = spare.partition("-")[0]  # NFS and file browsers leave files of their own here.
            if spare_size.isdecimal() and abs(int(spare_size) - size) <= size // 16:
                with suppress(FileNotFoundError):  # Another upload has claimed it.
                    os.rename(self._spares / spare, path)
                    break
        direct = 0 if data.ctypes.data % PAGE_BYTES else self._direct
        file = os.open(path, os.O_WRONLY | os.O_CREAT | direct, 0o600)
        try:
            if os.fstat(file).st_size > size:
                os.ftruncate(file, size)  # No bytes of the spare's last blob may stay.
            _sync_folder(self.path)
        except OSError:
            os.close(file)
            raise
        return file

    def _read(self, blob: Blob) -> Tensor:
        data = buffers.allocate(_padded(blob.size))
        direct = 0 if data.ctypes.data % PAGE_BYTES else self._direct
        try:
            file = os.open(self.path / blob.id, os.O_RDONLY | direct)
        except FileNotFoundError:
            if not self._spares.exists():
                raise  # The whole folder is away, as when its disk is not mounted. That is not damage.
            raise Unreadable(f"blob {blob.id} is missing from {self.path}") from None
        try:
            for start in range(0, data.size, _MOST_WRITE_BYTES):
                place = data.data[start : start + _MOST_WRITE_BYTES]
                if os.preadv(file, [place], start) != len(place):
                    raise Unreadable(f"blob {blob.id} in {self.path} is cut short")
        finally:
            os.close(file)
        return data[: blob.size]

    def _make_spares(self, blob_ids: Sequence[str]) -> None:
        for blob_id in blob_ids:
            path = self.path / blob_id
            with suppress(FileNotFoundError):
                path.rename(self._spares / f"{path.stat().st_size}-{blob_id}")

    def _drop_spares(self, everything: bool) -> None:
        now = time.time()
        idle = now - self._spares.stat().st_mtime > SPARES_IDLE_S
        for spare in list(self._spares.iterdir()):
            with suppress(FileNotFoundError):
                if everything or idle or now - spare.stat().st_ctime > _SPARE_LIFE_S:
                    spare.unlink()

    def _list(self) -> dict[str, float]:
        found = {}
        for name in os.listdir(self.path):
            with suppress(FileNotFoundError):
                found[name] = (self.path / name).stat().st_ctime
        return found

    def _write_note(self, path: Path, text: bytes, replace: bool) -> None:
        draft = self._spares / f"0-{secrets.token_hex(8)}"  # If a crash leaves it, it goes with the spares.
        try:
            with draft.open("wb") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            if replace:
                draft.replace(path)
            else:
                with suppress(FileExistsError):
                    os.link(draft, path)
        finally:
            draft.unlink(missing_ok=True)
        _sync_folder(self.path)


class _FileUpload(Upload):
    """A thread writes whatever has arrived. Between pieces it is given back, since a sender may be slow."""

    def __init__(self, folder: Folder, blob_id: str, data: Tensor, urgent: bool) -> None:
        self.id = blob_id
        self._folder = folder
        self._data = data
        self._urgent = urgent
        self._file: int | None = None
        self._filled = 0
        self._written = 0
        self._stopped = False
        self._lock = threading.Lock()  # It guards the choice between going on and giving the thread back.
        self._is_writing = False
        self._done: Future[None] = Future()
        self._done.set_running_or_notify_cancel()  # A waiter that is cancelled must not cancel it.

    def advance(self, filled: int) -> None:
        with self._lock:
            self._filled = filled
            if not self._is_writing and self._has_work():
                self._start()

    async def finish(self) -> list[Call]:
        with self._folder._translated():
            await asyncio.wrap_future(self._done)
        return []

    async def stop(self) -> None:
        with self._lock:
            self._stopped = True
            if not self._is_writing:
                self._start()
        with suppress(Error):
            await self.finish()

    def _has_work(self) -> bool:
        is_whole = self._filled == self._data.size
        return (
            self._stopped
            or self._file is None
            or is_whole
            or self._filled - self._written >= _LEAST_WRITE_BYTES
        )

    def _start(self) -> None:
        self._is_writing = True
        (self._folder._urgent if self._urgent else self._folder._patient).submit(self._work)

    def _work(self) -> None:
        if self._urgent:
            self._folder._urgent_uploads.add(self.id)
        failure = None
        try:
            while not self._stopped and not self._write_next():
                with self._lock:
                    if not self._has_work():
                        self._is_writing = False
                        return
        except Exception as error:
            failure = error
        finally:
            self._folder._urgent_uploads.discard(self.id)
        if self._file is not None:
            with suppress(OSError):  # By now the blob is synced, or else nobody will use it.
                os.close(self._file)
        if failure:
            self._done.set_exception(failure)
        else:
            self._done.set_result(None)

    def _write_next(self) -> bool:
        """Writes the whole pages that have arrived. Returns whether the blob is now durable."""
        if self._file is None:
            self._file = self._folder._open_for_writing(self.id, self._data)
        most = _MOST_WRITE_BYTES if self._urgent else _PATIENT_WRITE_BYTES
        is_sharing = time.monotonic() - self._folder.small_commit_at < _SHARING_S
        if is_sharing:
            most = _SHARING_WRITE_BYTES
        end = min(self._filled // PAGE_BYTES * PAGE_BYTES, self._written + most)
        if not self._urgent:
            self._let_urgent_ones_pass()
        while self._written < end:
            self._written += os.pwrite(self._file, self._data.data[self._written : end], self._written)
        rest = self._data.size - self._written
        if self._filled < self._data.size or rest >= PAGE_BYTES:
            if is_sharing:
                _sync_data(self._file)
            return False
        if rest:
            with mmap.mmap(-1, PAGE_BYTES) as page:  # It is aligned and holds zeros, unlike the buffer's end.
                page[:rest] = self._data.data[self._written :]
                if os.pwrite(self._file, page, self._written) != PAGE_BYTES:
                    raise OSError(errno.ENOSPC, "the last page was cut short")
        _sync_data(self._file)
        return True

    def _let_urgent_ones_pass(self) -> None:
        give_up = time.monotonic() + _MOST_PATIENCE_S
        while self._folder._urgent_uploads and time.monotonic() < give_up:
            time.sleep(0.002)


def _sync_folder(path: Path) -> None:
    folder = os.open(path, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
