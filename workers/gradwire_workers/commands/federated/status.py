"""The open round as a status shows it. A site's view is of itself alone, and does not grow with others."""

import json
from functools import lru_cache
from typing import Any

import msgspec

from gradwire_workers.commands.federated.clock import deadline_of
from gradwire_workers.commands.federated.quorum import (
    cohort_of,
    counts_once,
    is_secret,
    min_clients_of,
    most_each,
    quorum_of,
)
from gradwire_workers.commands.federated.secure import views
from gradwire_workers.federation.clients import is_among
from gradwire_workers.session.policy import Policy
from gradwire_workers.session.state import Session


def _seen_by(site: str | None, clients: list[str]) -> list[str]:
    if site is None:
        return clients
    return [site] if is_among(site, clients) else []


def of_round(session: Session, site: str | None, has_token: bool) -> dict[str, Any]:
    """The status's `round`, for one site or else for the owner."""
    federation = session.federation()
    participants = session.participants
    contributions = participants.values() if site is None else participants.of_client(site)
    clients = list(dict.fromkeys(participant.client for participant in contributions))
    cohort = cohort_of(session)
    expected = _seen_by(site, session.previous_clients if cohort is None else cohort)
    abandoned = session.abandoned
    if abandoned:
        abandoned = msgspec.structs.replace(abandoned, participants=_seen_by(site, abandoned.participants))
    if abandoned and site is not None and federation.secure:
        abandoned = msgspec.structs.replace(abandoned, reason=abandoned.reason.partition(": ")[0])
    return {
        "number": session.round.number,
        "received": None if site is not None and is_secret(session) else len(participants),
        "quorum": quorum_of(session),
        "min_clients": min_clients_of(session),
        "once_each": counts_once(federation),
        "most_each": most_each(session, has_token),
        "opened": session.round.opened if session.is_round_open else None,
        "deadline": deadline_of(session),
        "clients": clients,
        "contributions": [
            {"client": p.client, "weight": None if federation.secure else p.weight, "staleness": p.staleness}
            for p in contributions
        ],
        "cohort": None if cohort is None else expected,
        "missing": sorted(set(expected).difference(clients)),
        "last_abandoned": msgspec.to_builtins(abandoned),
        "secure": views.summary(session, site) if federation.secure else None,
    }


def of_site(session: Session, site: str) -> dict[str, Any]:
    """The status's `site`. The tags tell the site which of its own states count."""
    waiting = [participant.tag for participant in session.participants.of_client(site) if participant.tag]
    return {
        "client": site,
        "applied_tag": session.applied_tags.get(site),
        "waiting_tag": waiting[-1] if waiting else None,
    }


def config_of(session: Session) -> Any:
    """The config for the open round."""
    return session.federation().config if session.round_config is None else json.loads(session.round_config)


_shown = lru_cache(64)(Policy.shown)


def settings_for(session: Session, site: str) -> dict[str, Any]:
    """The settings, with no other client in the cohort."""
    shown = _shown(session.policy)
    federation = shown["federation"]
    if federation is None or federation["cohort"] is None:
        return shown
    return shown | {"federation": federation | {"cohort": _seen_by(site, federation["cohort"])}}
