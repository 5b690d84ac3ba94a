"""The open round as a status shows it, to the owner or to a site."""

from typing import Any

import msgspec

from gradwire_workers.commands.federated.quorum import (
    clients_of,
    cohort_of,
    counts_once,
    deadline_of,
    min_clients_of,
    most_each,
    quorum_of,
)
from gradwire_workers.federation import privacy
from gradwire_workers.session.state import Session


def describe(session: Session, site: str | None) -> dict[str, Any]:
    """The status's `round` and `privacy`. `site` is the client whose token asks, if one does."""
    federation = session.federation()
    clients = clients_of(session)
    cohort = cohort_of(session)
    described = {
        "number": session.round.number,
        "received": len(session.participants),
        "quorum": quorum_of(session),
        "min_clients": min_clients_of(session),
        "once_each": counts_once(federation),
        "most_each": most_each(session, has_token=site is not None),
        "opened": session.round.opened if clients else None,
        "deadline": deadline_of(session),
        "clients": clients,
        "contributions": [
            {"client": p.client, "weight": p.weight, "staleness": p.staleness}
            for p in session.participants.values()
        ],
        "cohort": cohort,
        "missing": sorted(set(session.previous_clients if cohort is None else cohort) - set(clients)),
        "last_abandoned": msgspec.to_builtins(session.abandoned),
    }
    spent = privacy.describe(session.spent, federation.privacy) if federation.privacy else None
    return {"round": described, "privacy": spent}


def hide_others(status: dict[str, Any], site: str) -> None:
    """Takes every other client out of a status. The counts stay."""

    def own(clients: list[str] | None) -> list[str] | None:
        return None if clients is None else [client for client in clients if client == site]

    if federation := status["settings"]["federation"]:
        federation["cohort"] = own(federation["cohort"])
    if open_round := status["round"]:
        for field in ("clients", "cohort", "missing"):
            open_round[field] = own(open_round[field])
        open_round["contributions"] = [each for each in open_round["contributions"] if each["client"] == site]
        if abandoned := open_round["last_abandoned"]:
            abandoned["participants"] = own(abandoned["participants"])
