"""Whether a write whose key has a receipt is a repeat, which gets the first one's answer."""

import msgspec
import xxhash

from gradwire.errors import Conflict, KeyReused, Rewound
from gradwire_workers.commands import rewind, verbs
from gradwire_workers.commands.messages import Command
from gradwire_workers.runtime.schema import quoted
from gradwire_workers.session.state import Session
from gradwire_workers.store.blobs.payload import Payload
from gradwire_workers.store.records import Receipt


def require_answerable(session: Session, command: Command, digest: int, receipt: Receipt) -> None:
    """Refuses another write under the key, and a repeat of one that no longer stands."""
    if command.sequence < receipt.sequence:
        raise Conflict(f"this Idempotency-Key has moved on to sequence {receipt.sequence}")
    if digest != receipt.digest or receipt.if_exists not in (None, command.if_exists):
        raise KeyReused("this Idempotency-Key was used with another request; give each write its own")
    if receipt.outcome.get("replaced") and not verbs.VERBS[command.verb].creates:
        raise Conflict(f"this write was applied, and session {quoted(command.session)} was then replaced")
    if not receipt.outcome.get("replaced") and _was_undone(receipt, session):
        raise Rewound(
            "this write was applied, and a rewind has undone it; a new write needs a new key",
            version=session.version,
        )


def _was_undone(receipt: Receipt, session: Session) -> bool:
    # A rewind abandons the open round, and takes the number of the version that it would have made.
    version = receipt.joined if receipt.made is None else receipt.made
    return receipt.joined in session.rewinds or (version is not None and rewind.has_undone(session, version))


def digest_of(command: Command, payload: Payload | None) -> int:
    """Tells a repeat of a write from another write under the same key."""
    # A fork's source may move on between the request and its repeat.
    checksum = command.origin or (payload and payload.blob.checksum)
    if command.origin_version is not None:  # Stored receipts hold digests of this very text.
        checksum = f"{command.origin}\0{command.origin_version}"
    return xxhash.xxh3_64_intdigest(
        msgspec.msgpack.encode((command.verb + command.label, command.fields, checksum))
    )
