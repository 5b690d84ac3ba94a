"""Deciding a site's messages in a secure round. Each is checked as far as the server can, and then logged."""

from typing import Any

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from msgspec.structs import replace

from gradwire.errors import AlreadyContributed, Conflict, Invalid, NotInCohort, Stale
from gradwire.secure.binding import Binding, agree
from gradwire.secure.limits import MOST_MEMBERS
from gradwire_workers.commands import checks
from gradwire_workers.commands.decision import Decision, Request
from gradwire_workers.commands.federated import budget, clock, identity, joining
from gradwire_workers.commands.federated.secure import phases, requests, unmasking, views
from gradwire_workers.runtime.schema import quoted
from gradwire_workers.session.effects.masked import VECTOR, AddMasked
from gradwire_workers.session.participants import Participant
from gradwire_workers.session.secure import Dealt, Keys, Phase, Progress
from gradwire_workers.session.state import Session

_PROBE = X25519PrivateKey.generate()
_FIELD_PRIME = 2**255 - 19


def _sender(session: Session, request: Request[Any], phase: Phase | None) -> str:
    """The site, if this is the round and the phase that its message is for."""
    views.require_secure(session)
    client = identity.required(request)
    checks.require_same(session, request.fields.session_id)
    present = session.secure_progress.phase
    if request.fields.round != session.round.number or phase not in (None, present):
        raise Stale(
            f"round {session.round.number} is in its {present} phase, so this message for round "
            f"{request.fields.round} is too late or too early",
            version=session.version,
        )
    if phase in (None, "keys"):
        return client
    if client not in phases.asked(session) or client in session.secure_left:
        raise NotInCohort(f"client {quoted(client)} is not in this secure round", version=session.version)
    if client in phases.answered(session):
        raise AlreadyContributed(
            f"client {quoted(client)} has sent its message for the {phase} phase", version=session.version
        )
    return client


def _taken(before: Session, after: Session, now: float) -> Decision:
    decision = Decision(after, outcome={"received": len(phases.answered(after)), "turn": after.turn()})
    if not before.is_round_open or clock.is_due(after, now):
        decision.deadline = clock.next_look_at(after, now)
    return decision


def take_keys(session: Session, request: Request[requests.SecureKeys]) -> Decision:
    """A site that has restarted may send new keys, until the members are fixed."""
    fields = request.fields
    client = _sender(session, request, "keys")
    budget.require_left(session)
    if not session.tensors:
        raise Conflict("the session has no parameters yet, and its owner must PUT them first")
    checks.staleness(session, fields.base_version, 0)
    if fields.revision != session.revision():
        raise Stale("the session has changed since that revision; read it again", version=session.version)
    if request.command.weight is not None:
        raise Invalid("this token has a weight, which a secure round cannot apply; ask for one without")
    joining.admit(session, client, has_token=True)
    if client not in session.secure_keys and len(session.secure_keys) >= MOST_MEMBERS:
        raise NotInCohort("this secure round is full", version=session.version)
    keys = Keys(fields.cipher_key, fields.mask_key, fields.seed_digest)
    _check_keys(session, client, keys)
    after = replace(session, secure_keys=session.secure_keys | {client: keys})
    if not session.is_round_open:
        opened = replace(session.round, opened=request.now)
        after = replace(after, round=opened, secure_progress=Progress("keys", request.now))
    return _taken(session, after, request.now)


def _check_keys(session: Session, client: str, keys: Keys) -> None:
    """The other members would each refuse a round with such a key."""
    others = (given for other, given in session.secure_keys.items() if other != client)
    taken = {key for given in others for key in (given.cipher_key, given.mask_key)}
    for name, key in (("cipher_key", keys.cipher_key), ("mask_key", keys.mask_key)):
        if key in taken:
            raise Invalid(f"{name} is in use in this round; each key must be fresh")
        taken.add(key)
        if int.from_bytes(key, "little") >= _FIELD_PRIME:
            raise Invalid(f"{name} is not an X25519 public key in its usual encoding")
        try:
            agree(_PROBE, key)
        except ValueError:
            raise Invalid(f"{name} is a point of small order, which would hide nothing") from None


def take_shares(session: Session, request: Request[requests.SecureShares]) -> Decision:
    client = _sender(session, request, "shares")
    given = request.fields.shares
    if odd := given.keys() ^ session.secure_keys.keys():
        name = min(odd)
        problem = f"names {quoted(name)}, who is no member" if name in given else f"lacks {quoted(name)}"
        raise Invalid(f"shares {problem}; it has an entry for each member, the sender too")
    dealt = {
        member: Dealt(shares.ciphertext, shares.seed_share_digest, shares.key_share_digest)
        for member, shares in given.items()
    }
    after = replace(session, secure_shares=session.secure_shares | {client: dealt})
    return _taken(session, after, request.now)


def take_update(session: Session, request: Request[requests.SecureUpdate]) -> Decision:
    client = _sender(session, request, "update")
    given = request.inputs["masked"]
    _, size = unmasking.layout_of(session)
    if given.keys() != {VECTOR} or given[VECTOR].dtype != np.uint64 or given[VECTOR].shape != (size,):
        raise Invalid(
            f"masked must hold just `{VECTOR}`, a uint64 tensor of shape [{size}], in a binary body"
        )
    participant = Participant(client, 1.0, 0, {}, tag=request.fields.tag)
    after = replace(session, participants=session.participants | {client: participant})
    decision = _taken(session, after, request.now)
    decision.effects = [AddMasked()]
    return decision


def take_unmask(session: Session, request: Request[requests.SecureUnmask]) -> Decision:
    """A site leaves out a dealer whose shares it could not open."""
    client = _sender(session, request, "unmask")
    fields = request.fields
    binding = Binding(session.id, session.round.number)
    dropped = session.secure_shares.keys() - session.participants.keys()
    for kind, shares, wanted in (
        ("seed", fields.seed_shares, session.participants.keys()),
        ("key", fields.key_shares, dropped),
    ):
        for dealer, share in shares.items():
            if dealer not in wanted:
                raise Invalid(f"{kind}_shares names {quoted(dealer)}, whose {kind} must stay secret")
            committed = getattr(session.secure_shares[dealer][client], f"{kind}_share_digest")
            if binding.digest(share, f"{kind} share", dealer, client) != committed:
                raise Invalid(f"{kind}_shares has for {quoted(dealer)} another share than that site dealt")
    revealed = session.secure_revealed | {client: fields.seed_shares | fields.key_shares}
    return _taken(session, replace(session, secure_revealed=revealed), request.now)


def leave(session: Session, request: Request[requests.SecureMessage]) -> Decision:
    """Spares the others the wait for a site that has lost its secrets, or has nothing to send."""
    client = _sender(session, request, None)
    if client not in session.secure_keys or client in session.secure_left:
        return _taken(session, session, request.now)
    if session.secure_progress.phase != "keys":
        return _taken(session, replace(session, secure_left=[*session.secure_left, client]), request.now)
    others = {other: keys for other, keys in session.secure_keys.items() if other != client}
    after = replace(session, secure_keys=others) if others else session.with_empty_round(session.round.number)
    return _taken(session, after, request.now)
