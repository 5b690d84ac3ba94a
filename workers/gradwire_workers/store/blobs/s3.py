"""Blobs in S3, as one object for each part.

A multipart upload that a crash cut short would be in no listing, and so could never be swept.
"""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

from gradwire import buffers
from gradwire.dtypes import Tensor
from gradwire.errors import Error, Invalid, Unavailable
from gradwire_workers.redis.script import Call
from gradwire_workers.store.blobs.base import Blob, BlobStore, Unreadable, Upload

PART_BYTES = 8 << 20  # Part of the stored format.
_PARTS_AT_ONCE = 8
TIMEOUT_S = 30  # For one part.
_RETRY_S = 5


class S3(BlobStore):
    """The endpoint, region and credentials come from the usual `AWS_*` variables."""

    name = "s3"
    least_bytes = 1 << 20

    def __init__(self, address: str) -> None:
        super().__init__(address)
        try:
            from obstore import exceptions, store
        except ImportError:
            raise Invalid(
                "--blobs s3:// needs the s3 extra: pip install '.[s3]' in gradwire's folder"
            ) from None
        self._errors = exceptions
        # Plain HTTP is only ever used for an endpoint that was given as `http://`.
        try:
            self._bucket: Any = store.from_url(
                address,
                client_options={"timeout": timedelta(seconds=TIMEOUT_S), "allow_http": True},
                retry_config={"max_retries": 4, "retry_timeout": timedelta(seconds=_RETRY_S)},
            )
        except (exceptions.BaseError, ValueError) as error:
            raise Invalid(f"--blobs looks like s3://BUCKET/PREFIX: {_first_line(error)}") from None

    def upload(self, blob_id: str, data: Tensor, urgent: bool) -> Upload:
        return _PartsUpload(self, blob_id, data)

    async def load(self, blob: Blob) -> Tensor:
        data = buffers.allocate(blob.size)
        places = asyncio.Semaphore(_PARTS_AT_ONCE)

        async def load_part(start: int) -> None:
            place = data.data[start : start + PART_BYTES]
            async with places:
                part = await self._get(_part_path(blob.id, start))
                if part is None or len(part) != len(place):
                    raise Unreadable(f"a part of blob {blob.id} in {self.address} is missing or cut short")
                place[:] = part

        _raise_first(
            await asyncio.gather(*map(load_part, range(0, blob.size, PART_BYTES)), return_exceptions=True)
        )
        return data

    async def remove(self, blob_ids: Sequence[str]) -> None:
        with self._translated():
            for blob_id in blob_ids:
                if parts := await self._bucket.list(blob_id).collect_async():
                    await self._bucket.delete_async([part["path"] for part in parts])

    async def listing(self) -> dict[str, float]:
        found: dict[str, float] = {}
        with self._translated():
            for part in await self._bucket.list().collect_async():
                blob_id = part["path"].partition("/")[0]
                found[blob_id] = max(found.get(blob_id, 0.0), part["last_modified"].timestamp())
        return found

    async def read_note(self, name: str) -> bytes | None:
        note = await self._get(name)
        return None if note is None else bytes(note)

    async def write_note(self, name: str, text: bytes, *, replace: bool) -> None:
        with self._translated(), suppress(self._errors.AlreadyExistsError):
            await self._bucket.put_async(name, text, mode="overwrite" if replace else "create")

    async def _put(self, path: str, data: memoryview) -> None:
        with self._translated():
            await self._bucket.put_async(path, data, use_multipart=False)

    async def _get(self, path: str) -> memoryview | None:
        with self._translated():
            try:
                return memoryview(await (await self._bucket.get_async(path)).bytes_async())
            except FileNotFoundError, self._errors.NotFoundError:
                return None

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except self._errors.PermissionDeniedError, self._errors.UnauthenticatedError:
            raise Error(f"{self.address} refuses this server's AWS credentials") from None
        except FileNotFoundError, self._errors.NotFoundError:
            raise Error(f"the bucket of {self.address} does not exist") from None
        except (self._errors.BaseError, OSError) as error:
            raise Unavailable(f"{self.address} is not available: {_first_line(error)}") from None


class _PartsUpload(Upload):
    def __init__(self, store: S3, blob_id: str, data: Tensor) -> None:
        self.id = blob_id
        self._store = store
        self._data = data
        self._parts: list[asyncio.Task[None]] = []
        self._places = asyncio.Semaphore(_PARTS_AT_ONCE)
        self._stopped = False

    def advance(self, filled: int) -> None:
        for start in range(len(self._parts) * PART_BYTES, filled, PART_BYTES):
            if filled >= min(start + PART_BYTES, self._data.size):
                self._parts.append(asyncio.create_task(self._put(start)))

    async def finish(self) -> list[Call]:
        _raise_first(await asyncio.shield(asyncio.gather(*self._parts, return_exceptions=True)))
        return []

    async def stop(self) -> None:
        self._stopped = True
        await asyncio.gather(*self._parts, return_exceptions=True)

    async def _put(self, start: int) -> None:
        async with self._places:
            if self._stopped:
                return
            try:
                await self._store._put(
                    _part_path(self.id, start), self._data.data[start : start + PART_BYTES]
                )
            except Error:
                self._stopped = True  # The other parts would each wait as long, only to fail too.
                raise


def _part_path(blob_id: str, start: int) -> str:
    return f"{blob_id}/{start // PART_BYTES}"


def _raise_first(outcomes: Sequence[BaseException | None]) -> None:
    for outcome in outcomes:
        if outcome:
            raise outcome


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0][:300]
