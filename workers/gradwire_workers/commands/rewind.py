"""Making a kept version the present, as a new version."""

from msgspec.structs import replace

from gradwire.errors import Conflict
from gradwire_workers.commands import checks, lifecycle, requests, versions
from gradwire_workers.commands.decision import Decision, Request
from gradwire_workers.commands.federated import rounds
from gradwire_workers.runtime.schema import quoted
from gradwire_workers.session.arrays import MODEL, Inputs
from gradwire_workers.session.effects.step import Assign, Clear
from gradwire_workers.session.state import Session


def target(session: Session, request: Request[requests.Rewind]) -> int:
    """The version to go back to. It is checked apart, since fetching that version takes time."""
    checks.require_same(session, request.fields.session_id)
    checks.staleness(session, request.fields.base_version, 0)
    rounds.require_not_unmasking(session)
    return versions.kept_number(session, request.fields.version, request.now)


def decide(session: Session, request: Request[requests.Rewind]) -> Decision:
    assert request.past
    past, arrays = request.past
    past, moved = lifecycle.under_policy(past, session.policy)
    if moved:
        raise Conflict(
            f"at version {past.version}, tensor {quoted(moved[0])} had the state of another rule; "
            "fork the session from that version"
        )
    history = {"step": past.step, "rewound_to": past.version}
    if session.is_round_open:
        abandoned = rounds.abandon(session, request.now, f"rewound to version {past.version}")
        session = abandoned.session
        history |= abandoned.history or {}
    version = session.version + 1
    rewound = replace(
        session,
        version=version,
        step=past.step,
        tensors=session.tensors if past.tensors == session.tensors else past.tensors,
        progress=past.progress,
        schedule_memory=past.schedule_memory,
        adapted_clip_norm=past.adapted_clip_norm,
        replies={},
        rewinds=session.rewinds | {version: past.version},
    )
    return Decision(
        rewound,
        [Clear(), *map(Assign, MODEL)],
        outcome={"rewound_to": past.version},
        history=history,
        derived=Inputs.copied(arrays, MODEL),
    )


def has_undone(session: Session, version: int) -> bool:
    """Whether the present does not descend from this version."""
    ancestor = session.version
    for made, copied in reversed(session.rewinds.items()):
        if made <= ancestor:
            if made <= version:
                break
            ancestor = copied
    return ancestor < version <= session.version
