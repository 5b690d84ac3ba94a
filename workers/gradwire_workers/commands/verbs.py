"""Every kind of command: its fields, its tensors, how it is decided and how it is answered."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from msgspec.structs import replace

from gradwire import codec
from gradwire.dtypes import Tensor
from gradwire.errors import Error, Invalid, NotFound, TooLarge
from gradwire_workers.commands import (
    backup,
    checkpoint,
    events,
    lifecycle,
    naming,
    parameters,
    requests,
    rewind,
    step,
    versions,
)
from gradwire_workers.commands.decision import Decision, Request
from gradwire_workers.commands.federated import (
    budget,
    clock,
    contribution,
    evaluations,
    rounds,
    sampling,
    upkeep,
)
from gradwire_workers.commands.federated.secure import advance, messages, views
from gradwire_workers.commands.federated.secure import requests as secure
from gradwire_workers.commands.messages import Command, Reply
from gradwire_workers.commands.metrics import Reported
from gradwire_workers.runtime.schema import Model, quoted, suggestion
from gradwire_workers.session import kept, terms
from gradwire_workers.session.arrays import FIELDS, Arrays, Inputs
from gradwire_workers.session.settings import Changes, Settings
from gradwire_workers.session.state import Session

Decoded = tuple[codec.Fields, codec.Views]

_REPLY_FIELDS = ("version", "step", "round", "revision", "turn")
_NO_SESSION = Session()


def _counters(session: Session, request: Request[Any], fields: dict[str, Any]) -> Reply:
    return Reply(200, fields)


@dataclass(frozen=True, slots=True)
class Verb:
    """One kind of command. A verb with no `decide` is a read."""

    fields: type[Model]
    tensors: tuple[str, ...] = ()  # The fields that hold tensors.
    decide: Callable[[Any, Request[Any]], Decision] | None = None
    reply: Callable[[Session, Request[Any], dict[str, Any]], Reply] = _counters
    untagged: str = "parameters"  # The field that a binary body's untagged tensors belong to.
    binary_only: bool = False  # Its body is documented as safetensors alone.
    creates: bool = False
    needs_arrays: bool = True  # Without this, the session need not be in memory.
    light: bool = False  # It does no work on the model.
    frees: bool = False  # It frees room, so it goes before a write that is due and has none.
    of_site: bool = False  # It speaks for a client, who has idempotency keys of its own.
    respells: bool = False  # It may name tensors by other spellings than the session's.
    keeps_turn: bool = False  # It seldom gives a waiting site work, unless it changes the version.


VERBS = {
    "step": Verb(
        requests.Step,
        ("gradients", "parameters", "rows"),
        step.decide,
        step.reply,
        untagged="gradients",
        respells=True,
        keeps_turn=True,
    ),
    "create": Verb(
        Settings,
        ("parameters",),
        lifecycle.create,
        lifecycle.status,
        creates=True,
        needs_arrays=False,
        respells=True,
    ),
    "restore": Verb(
        checkpoint.Checkpoint,
        ("parameters", "state"),
        checkpoint.restore,
        lifecycle.status,
        binary_only=True,
        creates=True,
        needs_arrays=False,
    ),
    "restore_backup": Verb(
        backup.Backup,
        (*FIELDS, backup.RECORDS, backup.VERSIONS),
        backup.restore,
        lifecycle.status,
        binary_only=True,
        creates=True,
        needs_arrays=False,
    ),
    "load": Verb(
        checkpoint.Load, ("parameters", "state"), checkpoint.load, lifecycle.status, binary_only=True
    ),
    "configure": Verb(Changes, (), lifecycle.configure, lifecycle.status, frees=True),
    "set_parameters": Verb(requests.SetParameters, ("parameters",), lifecycle.set_parameters, respells=True),
    "report": Verb(requests.Report, (), lifecycle.report),
    "contribute": Verb(
        requests.Contribution,
        (*terms.FIELDS, "scales"),
        contribution.decide,
        contribution.reply,
        of_site=True,
        respells=True,
        keeps_turn=True,
    ),
    "evaluate": Verb(requests.Evaluation, (), evaluations.decide, light=True, of_site=True, keeps_turn=True),
    "secure_keys": Verb(secure.SecureKeys, (), messages.take_keys, light=True, of_site=True),
    "secure_shares": Verb(secure.SecureShares, (), messages.take_shares, light=True, of_site=True),
    "secure_update": Verb(
        secure.SecureUpdate, ("masked",), messages.take_update, binary_only=True, of_site=True
    ),
    "secure_unmask": Verb(secure.SecureUnmask, (), messages.take_unmask, light=True, of_site=True),
    "secure_leave": Verb(secure.SecureMessage, (), messages.leave, light=True, of_site=True),
    "secure_view": Verb(requests.OfSite, reply=views.for_member, light=True, keeps_turn=True),
    "round": Verb(requests.Steer, (), rounds.steer),
    "keep": Verb(
        requests.KeepVersion, ("tensors",), versions.keep, versions.labelled, untagged="tensors", light=True
    ),
    "let_go": Verb(requests.NoFields, (), versions.let_go, light=True, frees=True),
    "rewind": Verb(requests.Rewind, (), rewind.decide),
    # No request sends these five: the engine makes them when they are due.
    "draw": Verb(requests.Population, (), sampling.draw_from_tokens, light=True),
    "open": Verb(requests.NoFields, (), sampling.start_clock, light=True),
    "advance": Verb(requests.Close, (), advance.decide),
    "close": Verb(requests.Close, (), rounds.close),
    "expire": Verb(requests.Expire, (), versions.expire, light=True),
    "versions": Verb(requests.NoFields, reply=versions.listing, needs_arrays=False, light=True),
    "label": Verb(requests.NoFields, reply=versions.read),
    "status": Verb(requests.Status, reply=lifecycle.status, needs_arrays=False, keeps_turn=True),
    "read": Verb(requests.Read, ("rows",), reply=parameters.read, keeps_turn=True),
    "checkpoint": Verb(requests.NoFields, reply=checkpoint.export),
    # The engine carries these out itself. `wake` only makes whatever is `due`, and `compact` a snapshot.
    "backup": Verb(backup.Choice),
    "tidy": Verb(requests.NoFields, needs_arrays=False, light=True),
    "compact": Verb(requests.NoFields),
    "delete": Verb(requests.NoFields),
    "wake": Verb(requests.Wake),
}


def writes(command: Command) -> bool:
    return VERBS[command.verb].decide is not None or command.verb == "delete"


def missing(name: str) -> NotFound:
    return NotFound(f"there is no session {quoted(name)}; create it with PUT /v1/sessions/NAME")


@cache
def _defaults(model: type[Model]) -> Model:
    return model.parse({})


def decode(command: Command, body: Tensor) -> Decoded:
    most = command.limits.header_bytes
    if codec.header_size(body) > most:
        raise TooLarge(f"the file's header is past the limit of {most} bytes (--max-header)")
    return codec.decode(body)


def read_request(
    command: Command, body: Tensor | None, arrays: Arrays, decoded: Decoded | None = None
) -> Request[Any]:
    """`decoded` is the body's, if the caller has that already. It stays as it is."""
    verb = VERBS[command.verb]
    fields: codec.Fields = {}
    inputs = Inputs(arrays.backend, {}, body)
    if body is not None:
        fields, inputs.views = decoded or decode(command, body)
        inputs.tensors = codec.by_field(inputs.views, verb.untagged)
    for field in inputs.tensors:
        if field not in verb.tensors:
            raise Invalid(
                f"this request takes no tensors in {quoted(field)}; {suggestion(field, verb.tensors)}"
            )
    for field in verb.tensors:
        if field in fields:
            raise Invalid(f"in a binary body, {field} goes as tensors named @{field}/NAME, not as metadata")
    if verb.fields in (Settings, requests.SetParameters):
        # What GET returned can be PUT as it is.
        fields = {name: value for name, value in fields.items() if name not in _REPLY_FIELDS}
    fields = fields | command.fields
    parsed = verb.fields.parse(fields, also_known=verb.tensors) if fields else _defaults(verb.fields)
    return Request(command, parsed, inputs, arrays, time.time())


def decide(
    session: Session | None,
    command: Command,
    body: Tensor | None,
    arrays: Arrays,
    past: tuple[Session, Arrays] | None = None,
    decoded: Decoded | None = None,
) -> tuple[Request[Any], Decision]:
    """All validation and policy of a write. It changes nothing, and raises if the write is refused."""
    verb = VERBS[command.verb]
    assert verb.decide
    request = read_request(command, body, arrays, decoded)
    request.past = past
    before = None if verb.creates else session
    if verb.respells:
        naming.respell(before, request)
    decision = verb.decide(session, request)
    metrics = vars(request.fields).get("metrics")
    if isinstance(metrics, Reported) and metrics.left_out:
        decision.outcome = decision.outcome | {"ignored_metrics": metrics.left_out}
    if decision.session is not session or not verb.creates:  # Else `if_exists` has kept it.
        _follow(before or _NO_SESSION, request, decision)
    if verb.reply is lifecycle.status:
        budget.describe(decision.session)  # This caches ε, so the reply will not compute it on the loop.
    return request, decision


def _follow(before: Session, request: Request[Any], decision: Decision) -> None:
    """Adds what follows from any write, whichever verb made it."""
    after = upkeep.followed(before, decision.session)
    if before is not _NO_SESSION:
        after = kept.follow(before, after)
        if _is_revised(before, after):
            after = replace(after, revisions=before.revisions + 1)
    decision.session = after
    decision.events = events.of_write(before, request, decision)


def may_account(session: Session | None, command: Command) -> bool:
    """Whether deciding or answering may have to compute ε."""
    verb = VERBS[command.verb]
    if verb.creates or command.verb == "configure":
        return True
    return session is not None and not verb.of_site and budget.privacy_of(session) is not None


def work_bytes(session: Session, command: Command, footprint: int) -> int:
    """About how many of a session's `footprint` bytes a command works on."""
    verb = VERBS[command.verb]
    if verb.light:
        return 0
    federation = session.policy.settings.federation if verb.of_site else None
    if federation and federation.robust:
        # Such a footprint has room for the whole quorum, and a contribution fills only its own place.
        return session.contribution_bytes()
    return footprint


def _is_revised(before: Session, after: Session) -> bool:
    return (
        after.settings != before.settings
        or after.tensors is not before.tensors
        or after.cohort is not before.cohort
        or after.draw is not before.draw
        or after.round_config != before.round_config
        or after.is_budget_spent != before.is_budget_spent
    )


def answer(session: Session, request: Request[Any], outcome: dict[str, Any]) -> Reply:
    fields = {"version": session.version, "step": session.step, **outcome}
    return VERBS[request.command.verb].reply(session, request, fields)


def catch_up(command: Command, reply: Reply, session: Session) -> None:
    """Brings a reply's counters up to date after a `due` write, such as the close of its round.

    A reply with tensors, or a status, stays as it is, since all of it must be of one version.
    """
    if reply.body is None and VERBS[command.verb].reply not in (lifecycle.status, versions.labelled):
        reply.fields |= {"version": session.version, "step": session.step}


def due(session: Session, now: float) -> Command | None:
    """A write that the session needs before it serves anyone, such as closing a round."""
    if 0 < session.labels_expire <= now:
        return Command("expire", "", fields={"at": now})
    if clock.is_due(session, now):
        return Command("advance" if session.secure_keys else "close", "")
    return None


def fallback_command(command: Command, error: Error) -> Command:
    """The write to make when one that was `due` is refused, so that the session is never stuck."""
    failure = f"its result could not be applied: {error.detail}"
    return Command(command.verb, command.session, fields={"failure": failure})
