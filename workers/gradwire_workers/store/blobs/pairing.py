"""Ties a blob store to one Redis. Beside another, or an older copy, its blobs would look like garbage.

Both hold the same random id, and a generation that rises whenever the blobs have changed.
"""

import secrets
from typing import Any

from gradwire.errors import Invalid
from gradwire_workers.redis import keys
from gradwire_workers.redis.link import Link
from gradwire_workers.redis.script import Script
from gradwire_workers.store.blobs.base import BlobStore

_PROPOSED_ID = "proposed-id"  # It is written first, so that a crash or a race during pairing does no harm.
_ID = "id"
GENERATION = "generation"

_RAISE = Script(f"return redis.call('HINCRBY', '{keys.STORE}', 'generation', 1)", when_full=True)


async def pair(link: Link, store: BlobStore | None) -> None:
    """Pairs a new store with a Redis that has none, and refuses any other two that do not belong together."""
    where = f"Redis at {link.address.shown}"
    known, address = await _recorded(link, "id", "address")
    if store is None:
        if known:
            raise Invalid(f"{where} keeps its blobs in {address.decode()}; give that as --blobs")
        return
    paired = await store.read_note(_ID)
    if paired is None and known is None:
        await store.write_note(_PROPOSED_ID, secrets.token_hex(16).encode(), replace=False)
    own = paired or await store.read_note(_PROPOSED_ID)
    if paired is None and known is None:
        await link.send_durably(
            keys.FLEET, (b"HSETNX", keys.STORE, "address", store.address), (b"HSETNX", keys.STORE, "id", own)
        )
    known, address = await _recorded(link, "id", "address")
    if known is None:
        raise Invalid(
            f"--blobs {store.address} holds the blobs of another Redis than {where}, or of one that has "
            "since been emptied; give the right Redis, or an empty folder or prefix"
        )
    if known != own:
        raise Invalid(
            f"--blobs {store.address} is not the store of {where}, which was set up with {address.decode()}; "
            "give every process the same --blobs, and share a folder between their hosts"
        )
    if paired is None:
        await store.write_note(_ID, known, replace=False)


async def mismatch(link: Link, store: BlobStore) -> str | None:
    """Why this Redis may not judge which of the store's blobs are in use, or None if it may."""
    # The store is read first: another sweeper raises Redis's generation before the store's.
    own_id = await store.read_note(_ID)
    own_generation = int(await store.read_note(GENERATION) or 0)
    known, generation = await _recorded(link, "id", "generation")
    if known is None or known != own_id:
        return "Redis and the blob store no longer belong together"
    if int(generation or 0) < own_generation:
        return (
            f"Redis is an older copy than the blob store; to keep it, delete the store's `{GENERATION}` file"
        )
    return None


async def raise_generation(link: Link, store: BlobStore) -> None:
    (generation,) = await link.send_durably(keys.FLEET, _RAISE(keys.FLEET))
    await store.write_note(GENERATION, b"%d" % generation, replace=True)


async def _recorded(link: Link, *fields: str) -> list[Any]:
    (values,) = await link.send_durably(keys.FLEET, (b"HMGET", keys.STORE, *fields))
    return list(values)
