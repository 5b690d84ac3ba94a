"""From the sum of masked vectors and the revealed shares to the sums of an ordinary round."""

from itertools import islice

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from gradwire.dtypes import Tensor, is_float
from gradwire.secure import shamir, vectors
from gradwire.secure.binding import Binding, agree, public_of
from gradwire_workers.backends import Array
from gradwire_workers.session import precision
from gradwire_workers.session.arrays import Arrays
from gradwire_workers.session.effects.masked import VECTOR
from gradwire_workers.session.state import Session


class Spoiled(Exception):
    """The masks cannot be taken off, because a site did not follow the protocol. `suspects` may be empty."""

    def __init__(self, reason: str, suspects: list[str]) -> None:
        self.reason = reason
        self.suspects = suspects


def layout_of(session: Session) -> tuple[dict[str, slice], int]:
    """Frozen tensors do not travel, and under privacy neither do buffers."""
    is_private = session.federation().privacy is not None
    moving = {
        name: info.shape
        for name, info in session.tensors.items()
        if not info.frozen and not (is_private and info.buffer)
    }
    return vectors.layout(moving)


def _secret_of(session: Session, dealer: str, places: dict[str, int]) -> bytes:
    revealed = session.secure_revealed
    shares = ((places[site], revealed[site][dealer]) for site in revealed if dealer in revealed[site])
    return shamir.combine(dict(islice(shares, session.secure_progress.threshold)))


def _masks(session: Session) -> list[tuple[bytes, int]]:
    """What cancels each mask that is left in the sum. Every rebuilt secret is checked first."""
    binding = Binding(session.id, session.round.number)
    keys = session.secure_keys
    places = {member: x for x, member in enumerate(sorted(keys), 1)}
    masks = []
    cheats = []
    for dealer in session.secure_shares:
        secret = _secret_of(session, dealer, places)
        if dealer in session.participants:
            is_right = binding.digest(secret, "seed", dealer) == keys[dealer].seed_digest
            key, sign = binding.own_mask(secret, dealer)
            masks.append((key, -sign))
        else:
            # The masks that this site would have added are what the survivors' ones lack to cancel.
            private = X25519PrivateKey.from_private_bytes(secret)
            is_right = public_of(private) == keys[dealer].mask_key
            for survivor in session.participants:
                masks.append(binding.pair_mask(agree(private, keys[survivor].mask_key), dealer, survivor))
        if not is_right:
            cheats.append(dealer)
    if cheats:
        raise Spoiled("shares did not give the secret that their dealer committed to", cheats)
    return masks


def sums_of(session: Session, arrays: Arrays) -> tuple[dict[str, Array], float]:
    """The round's sums as `aggregate.of_sums` takes them, and its weight."""
    places, size = layout_of(session)
    vector = np.empty(size, np.uint64)
    arrays.backend.download([arrays["round"][VECTOR]], [vector])
    vectors.add_masks(vector, _masks(session))
    signed = vector.view(np.int64)
    count = len(session.participants)
    weight = float(signed[vectors.WEIGHT]) / vectors.SCALE
    is_weight_possible = weight == count if session.federation().privacy else weight > 0
    if signed[vectors.COUNT] != count or not is_weight_possible:
        raise Spoiled("a site's vector was not masked or made as the protocol says", [])
    sums = {}
    for name, place in places.items():
        total = signed[place] * (1 / vectors.SCALE)
        if session.tensors[name].buffer:
            sums[name] = _of_buffer(session, arrays, name, total, weight)
        else:
            (sums[name],) = arrays.backend.upload([total], [total.dtype])
    return sums, weight


def _of_buffer(session: Session, arrays: Arrays, name: str, changes: Tensor, weight: float) -> Array:
    """The weighted sum of a float buffer's values, or an integer one's new value."""
    backend = arrays.backend
    info = session.tensors[name]
    stored = arrays["parameters"][name].reshape(-1)
    (total,) = backend.upload([changes], [changes.dtype])
    if is_float(info.dtype):
        served = precision.rounded_to(backend, stored, info.dtype)  # The sites' changes are from this.
        return served.astype(np.float64) * weight + total
    change = backend.xp.rint(total / weight).astype(np.int64)
    return (stored.astype(np.int64) + change).astype(stored.dtype)
