"""One site's secrets for one secure round, and the messages that it makes from them. It does no I/O."""

import os
from base64 import b64decode, b64encode
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from gradwire.dtypes import Tensor
from gradwire.errors import Forbidden
from gradwire.secure import shamir, vectors
from gradwire.secure.binding import Binding, agree, public_of
from gradwire.secure.limits import MOST_MEMBERS, NONCE_BYTES, SECRET_BYTES, SHARE_BYTES, least_threshold


def _text(raw: bytes) -> str:
    return b64encode(raw).decode()


def _require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise Forbidden(f"this site refuses to go on with the secure round: {otherwise}")


class Member:
    """Call the methods in order. Each raises `Forbidden` if the server asks for what could expose a site."""

    def __init__(self, binding: Binding, client: str) -> None:
        self.binding = binding
        self.client = client
        self._cipher_key = X25519PrivateKey.from_private_bytes(os.urandom(SECRET_BYTES))
        self._mask_secret = os.urandom(SECRET_BYTES)
        self._mask_key = X25519PrivateKey.from_private_bytes(self._mask_secret)
        self._seed = os.urandom(SECRET_BYTES)
        self._threshold = 0
        self._mask_keys: dict[str, bytes] = {}  # by member
        self._agreed: dict[str, bytes] = {}  # by member, from the cipher keys
        self._held: dict[str, tuple[bytes, bytes] | None] = {}  # by dealer, the shares of its seed and key
        self._has_masked = False
        self._survivors: set[str] | None = None

    @property
    def dealers(self) -> int:
        return len(self._held)

    def keys(self) -> dict[str, str]:
        return {
            "cipher_key": _text(public_of(self._cipher_key)),
            "mask_key": _text(public_of(self._mask_key)),
            "seed_digest": _text(self.binding.digest(self._seed, "seed", self.client)),
        }

    def deal(self, members: Mapping[str, Mapping[str, str]], threshold: int) -> dict[str, dict[str, str]]:
        """The shares of this site's seed and mask key, for each member."""
        public = [keys[kind] for keys in members.values() for kind in ("cipher_key", "mask_key")]
        _require(not self._threshold, "it has dealt its shares already")
        _require(members.get(self.client) == self.keys(), "its own keys are not among the members'")
        _require(len(set(map(b64decode, public))) == len(public), "two of the members' keys are the same")
        _require(
            least_threshold(len(members)) <= threshold <= len(members) <= MOST_MEMBERS,
            f"a threshold of {threshold} is not safe for {len(members)} members",
        )
        self._threshold = threshold
        seed_shares = shamir.split(self._seed, len(members), threshold)
        key_shares = shamir.split(self._mask_secret, len(members), threshold)
        dealt = {}
        for member, seed_share, key_share in zip(sorted(members), seed_shares, key_shares, strict=True):
            self._mask_keys[member] = b64decode(members[member]["mask_key"])
            self._agreed[member] = agree(self._cipher_key, b64decode(members[member]["cipher_key"]))
            cipher = AESGCM(self.binding.cipher_key(self._agreed[member], self.client, member))
            nonce = os.urandom(NONCE_BYTES)
            dealt[member] = {
                "ciphertext": _text(nonce + cipher.encrypt(nonce, seed_share + key_share, None)),
                **self._digests(seed_share, key_share, self.client, member),
            }
        return dealt

    def _digests(self, seed_share: bytes, key_share: bytes, dealer: str, recipient: str) -> dict[str, str]:
        return {
            "seed_share_digest": _text(self.binding.digest(seed_share, "seed share", dealer, recipient)),
            "key_share_digest": _text(self.binding.digest(key_share, "key share", dealer, recipient)),
        }

    def receive(self, shares: Mapping[str, Mapping[str, str]]) -> None:
        """Takes what each dealer sent this site."""
        _require(not self._held, "it has had its shares already")
        _require(
            self.client in shares and shares.keys() <= self._agreed.keys(), "the dealers are not members"
        )
        _require(len(shares) >= self._threshold, "there are fewer dealers than the threshold")
        self._held = {dealer: self._opened(dealer, dealt) for dealer, dealt in shares.items()}

    def _opened(self, dealer: str, dealt: Mapping[str, str]) -> tuple[bytes, bytes] | None:
        """None if the dealer sent something else than it committed to."""
        cipher = AESGCM(self.binding.cipher_key(self._agreed[dealer], dealer, self.client))
        sealed = b64decode(dealt["ciphertext"])
        with suppress(InvalidTag):
            both = cipher.decrypt(sealed[:NONCE_BYTES], sealed[NONCE_BYTES:], None)
            shares = both[:SHARE_BYTES], both[SHARE_BYTES:]
            if self._digests(*shares, dealer, self.client).items() <= dealt.items():
                return shares
        return None

    def mask(self, vector: Tensor) -> None:
        """Masks the vector in place."""
        _require(bool(self._held), "it has had no shares")
        _require(not self._has_masked, "two updates under the same masks would show their difference")
        self._has_masked = True
        pairs = [
            self.binding.pair_mask(agree(self._mask_key, self._mask_keys[other]), self.client, other)
            for other in self._held
            if other != self.client
        ]
        vectors.add_masks(vector, [self.binding.own_mask(self._seed, self.client), *pairs])

    def reveal(self, survivors: Sequence[str], dropped: Sequence[str]) -> dict[str, Any]:
        """The shares of the survivors' seeds, and of the other dealers' mask keys."""
        alive = set(survivors)
        _require(alive.isdisjoint(dropped), "it was asked for both shares of one member")
        _require(self._survivors in (None, alive), "it was given two different lists of survivors")
        _require(
            alive.union(dropped) == self._held.keys(), "the survivors and the dropped are not the dealers"
        )
        _require(self._has_masked and self.client in alive, "its own update is not in the sum")
        _require(len(alive) >= self._threshold, "there are fewer survivors than the threshold")
        self._survivors = alive
        held = {dealer: shares for dealer, shares in self._held.items() if shares}
        return {
            "seed_shares": {dealer: _text(seed) for dealer, (seed, _) in held.items() if dealer in alive},
            "key_shares": {dealer: _text(key) for dealer, (_, key) in held.items() if dealer not in alive},
        }
