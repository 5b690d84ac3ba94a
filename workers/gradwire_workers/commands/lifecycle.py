"""Creating, describing and reconfiguring a session."""

import math
import secrets
from typing import Any

from msgspec.structs import replace

from gradwire.dtypes import NAMES
from gradwire.errors import AlreadyExists, Conflict, Invalid
from gradwire_workers.commands import averaged, origin, parameters, requests, step, versions
from gradwire_workers.commands.decision import Decision, Request
from gradwire_workers.commands.federated import budget, identity, rounds
from gradwire_workers.commands.federated import status as federated
from gradwire_workers.commands.footprint import footprint
from gradwire_workers.commands.messages import Reply
from gradwire_workers.rules import Rule
from gradwire_workers.runtime.schema import quoted
from gradwire_workers.session.effects.average import DropAverages
from gradwire_workers.session.effects.step import Assign
from gradwire_workers.session.policy import Policy
from gradwire_workers.session.settings import Changes, Settings
from gradwire_workers.session.state import FORMAT, Session


def begin(policy: Policy, now: float) -> Session:
    """An empty session. Its id starts with the time, so that the index can tell a creation that died."""
    session_id = f"{int(now):09x}{secrets.token_hex(8)}"
    return Session(session_id, now, policy.text, origin.digest(policy), created_in_format=FORMAT)


def apply_if_exists(
    existing: Session | None, request: Request[Any], created: Decision, asked: Settings
) -> Decision:
    """`created`, which was made from `asked`, or whatever `if_exists` makes of it when the name is taken."""
    choice = request.command.if_exists
    name = quoted(request.command.session)
    new = created.session
    if existing is None or choice == "replace":
        return created
    if choice == "error":
        raise AlreadyExists(
            f"session {name} exists, at version {existing.version}; pass if_exists=keep to go on with it, "
            "or if_exists=replace to start afresh",
            version=existing.version,
        )
    if differing := origin.differences(existing, asked):
        raise AlreadyExists(f"session {name} exists with other settings for {', '.join(differing)}")
    for tensor, info in new.tensors.items():
        kept = existing.tensors.get(tensor)
        if kept is None or kept.shape != info.shape:
            raise AlreadyExists(
                f"session {name} exists without a tensor {quoted(tensor)} of shape {list(info.shape)}"
            )
    return Decision(existing)


def create(existing: Session | None, request: Request[Settings]) -> Decision:
    created = Decision(begin(Policy(request.fields), request.now), status=201)
    if request.inputs["parameters"]:
        created.session = parameters.accept(created.session, request, add=True)
        created.effects = [Assign("parameters")]
        created.history = {}
    return apply_if_exists(existing, request, created, request.fields)


def reconfigured(session: Session, policy: Policy) -> tuple[Session, list[str]]:
    """`under_policy`, for settings that a user gives: each of their patterns must match a tensor."""
    if session.tensors:
        policy.require_matches(session.tensors)
    return under_policy(session, policy)


def under_policy(session: Session, policy: Policy) -> tuple[Session, list[str]]:
    """The session under another policy, and the tensors whose state no longer suits their rule."""
    before = session.policy
    after = replace(session, settings=policy.text)
    if _watched(policy) != _watched(before):
        after = replace(after, schedule_memory={})
    grouped = policy.settings.groups or before.settings.groups
    refrozen = policy.settings.frozen != before.settings.frozen
    if grouped or refrozen or _kind(policy.rules[0]) != _kind(before.rules[0]):
        after = parameters.regroup(after, session.tensors)
    old = [*map(_kind, before.rules)]
    new = [*map(_kind, policy.rules)]
    moved = [n for n in session.progress if old[session.tensors[n].group] != new[after.tensors[n].group]]
    return after, moved


def _watched(policy: Policy) -> list[Any]:
    """The settings whose change resets a schedule's memory. A new patience, for one, does not."""
    return [(policy.settings.schedule or {}).get(key) for key in ("name", "metric", "mode")]


def _kind(rule: Rule) -> tuple[str, str | None]:
    return rule.name, rule.settings().get("preset")


def _keeping_state(session: Session, policy: Policy) -> Session:
    after, moved = reconfigured(session, policy)
    if moved:
        raise Invalid(
            f"groups: tensor {quoted(moved[0])} has state, so its rule cannot change; fork the session"
        )
    return after


def configure(session: Session, request: Request[Changes]) -> Decision:
    after = _keeping_state(session, session.policy.changed(request.fields))
    if session.participants and after.policy.settings.frozen != session.policy.settings.frozen:
        raise Conflict("the round has contributions; close or abandon it before changing frozen")
    decision = rounds.reconfigure(session, after, request.now)
    if averaged.is_switched(session, after):
        decision.effects.append(DropAverages())
    if after.policy.settings.keep != session.policy.settings.keep:
        decision.free_states = 0  # Keeping less is a way out of a full disk.
    return decision


def set_parameters(session: Session, request: Request[requests.SetParameters]) -> Decision:
    """A new tensor and its group may each need the other, so they can come in one write."""
    if request.fields.groups is None:
        return parameters.set_parameters(session, request)
    policy = session.policy.changed(Changes(groups=request.fields.groups))
    decision = parameters.set_parameters(replace(session, settings=policy.text), request)
    decision.session = _keeping_state(replace(decision.session, settings=session.settings), policy)
    return decision


def report(session: Session, request: Request[requests.Report]) -> Decision:
    version = versions.number(session, request.fields.version, request.now)
    metrics = request.fields.metrics
    return Decision(step.observe(session, metrics), history={"version": version, "metrics": metrics})


def summary(session: Session) -> dict[str, Any]:
    """What a list shows of a session, apart from its counters."""
    federation = session.policy.settings.federation
    return {
        "id": session.id,
        "created": session.created,
        "optimizer": session.policy.rules[0].name,
        "parameter_count": sum(math.prod(info.shape) for info in session.tensors.values()),
        "state_bytes": footprint(session),
        "mode": federation.mode if federation else None,
    }


def _script_lr(session: Session) -> float | None:
    if session.script_lr is None and session.policy.settings.script_owns_lr:
        return session.policy.rules[0].lr  # It has taken no step yet.
    return session.script_lr


def _schedule_factor(session: Session) -> float | None:
    schedule = session.policy.schedule
    try:
        return schedule.factor(session.step, session.schedule_memory) if schedule else 1.0
    except Invalid:  # It overflows.
        return None


def _last_rewind(session: Session) -> dict[str, int] | None:
    made = next(reversed(session.rewinds), None)
    return None if made is None else {"version": made, "rewound_to": session.rewinds[made]}


def status(session: Session, request: Request[Any], fields: dict[str, Any]) -> Reply:
    tensors = {
        name: {
            "dtype": NAMES[info.dtype],
            "shape": info.shape,
            "buffer": info.buffer,
            "frozen": info.frozen,
            "group": info.group - 1 if info.group else None,
        }
        for name, info in session.tensors.items()
    }
    site = identity.named_or_proven(request) if request.command.verb == "status" else None
    federation = session.policy.settings.federation
    described = {
        "name": request.command.session,
        **summary(session),
        "revision": session.revision(),
        "turn": session.turn(),
        "settings": session.policy.shown() if site is None else federated.settings_for(session, site),
        "tensors": tensors,
        "script_lr": _script_lr(session),
        "schedule_factor": _schedule_factor(session),
        "last_rewind": _last_rewind(session),
        "round": None,
        "privacy": budget.describe(session),
        "config": federated.config_of(session) if federation else None,
        "site": None if site is None else federated.of_site(session, site),
    }
    if federation and federation.traits.gathers:
        described["round"] = federated.of_round(session, site, has_token=request.command.client is not None)
    return Reply(200, described | fields)
