"""What a session holds of a secure round. Nothing here lets anyone unmask a single update."""

from typing import Literal

import msgspec

Phase = Literal["keys", "shares", "update", "unmask"]


class Progress(msgspec.Struct, frozen=True):
    phase: Phase = "keys"
    since: float = 0.0  # when the phase began
    threshold: int = 0  # set once the members are fixed


class Keys(msgspec.Struct, frozen=True, array_like=True, gc=False):
    cipher_key: bytes
    mask_key: bytes
    seed_digest: bytes


class Dealt(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A dealer's two shares for one member: encrypted, and as digests for the server to check."""

    ciphertext: bytes
    seed_share_digest: bytes
    key_share_digest: bytes


class Trouble(msgspec.Struct, frozen=True):
    """Secure rounds that have failed in a row, and the site that sits out because of them."""

    failures: int = 0
    tried: list[str] = []  # those who have sat out during these failures, to no avail
    excluded: str | None = None
    until_round: int = 0
