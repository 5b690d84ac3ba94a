"""What the owner and a site may see of a secure round."""

from typing import Any

import msgspec

from gradwire.errors import Conflict
from gradwire_workers.commands import requests
from gradwire_workers.commands.decision import Request
from gradwire_workers.commands.federated import identity
from gradwire_workers.commands.federated.secure import phases
from gradwire_workers.commands.messages import Reply
from gradwire_workers.session.state import Session


def require_secure(session: Session) -> None:
    if not session.federation().secure:
        raise Conflict('this session is not secure; its owner can set {"federation": {"secure": true}}')


def summary(session: Session, site: str | None) -> dict[str, Any]:
    """The status's `round.secure`."""

    def seen(clients: list[str]) -> list[str]:
        return [client for client in clients if site in (None, client)]

    excluded = phases.excluded(session)
    return {
        "phase": session.secure_progress.phase,
        "threshold": session.secure_progress.threshold or None,
        "members": seen(sorted(session.secure_keys)),
        "awaited": seen(phases.awaited(session)),
        "excluded": excluded if site in (None, excluded) else None,
    }


def for_member(session: Session, request: Request[requests.OfSite], fields: dict[str, Any]) -> Reply:
    """What the site needs for the present phase. One that is not asked in it learns only the phase."""
    require_secure(session)
    client = identity.required(request)
    progress = session.secure_progress
    is_asked = client in phases.asked(session) and client not in session.secure_left
    view = {
        "session_id": session.id,
        "round": session.round.number,
        "turn": session.turn(),
        "phase": progress.phase,
        "is_member": is_asked,
    }
    if is_asked and progress.phase == "shares":
        view["threshold"] = progress.threshold
        view["members"] = {member: _as_json(keys) for member, keys in session.secure_keys.items()}
    if is_asked and progress.phase == "update":
        view["shares"] = {dealer: _as_json(dealt[client]) for dealer, dealt in session.secure_shares.items()}
    if is_asked and progress.phase == "unmask":
        view["survivors"] = sorted(session.participants)
        view["dropped"] = sorted(session.secure_shares.keys() - session.participants.keys())
    return Reply(200, fields | view)


def _as_json(struct: msgspec.Struct) -> Any:
    """As an object, with its bytes in base64."""
    return msgspec.to_builtins(msgspec.structs.asdict(struct))
