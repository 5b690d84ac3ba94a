"""Keys and digests, each bound to one session, one round and one purpose."""

import hashlib
from dataclasses import dataclass

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from gradwire.secure.limits import SECRET_BYTES

_PROTOCOL = "gradwire secure 1"


@dataclass(frozen=True)
class Binding:
    session_id: str
    round: int

    def _context(self, purpose: str, *clients: str) -> bytes:
        # Each part comes after its length, so that no two lists of parts give the same bytes.
        parts = [text.encode() for text in (_PROTOCOL, self.session_id, str(self.round), purpose, *clients)]
        return b"".join(len(part).to_bytes(4) + part for part in parts)

    def _key(self, secret: bytes, purpose: str, *clients: str) -> bytes:
        return HKDF(SHA256(), SECRET_BYTES, salt=None, info=self._context(purpose, *clients)).derive(secret)

    def digest(self, secret: bytes, purpose: str, *clients: str) -> bytes:
        """Commits to a secret that is too random to guess."""
        return hashlib.sha256(self._context(purpose, *clients) + secret).digest()

    def cipher_key(self, agreed: bytes, dealer: str, recipient: str) -> bytes:
        return self._key(agreed, "cipher", dealer, recipient)

    def own_mask(self, seed: bytes, client: str) -> tuple[bytes, int]:
        """The key of the mask's stream, and the sign with which `client` adds it."""
        return self._key(seed, "own mask", client), 1

    def pair_mask(self, agreed: bytes, client: str, other: str) -> tuple[bytes, int]:
        """Likewise. The other's sign is the opposite, so the two cancel in the sum."""
        return self._key(agreed, "pair mask", *sorted([client, other])), 1 if client < other else -1


def agree(private: X25519PrivateKey, public: bytes) -> bytes:
    """Raises ValueError for a point of small order, with which anyone would know the result."""
    return private.exchange(X25519PublicKey.from_public_bytes(public))


def public_of(private: X25519PrivateKey) -> bytes:
    return private.public_key().public_bytes_raw()
