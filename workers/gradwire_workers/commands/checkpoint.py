"""A whole session as one safetensors file. A fork is a checkpoint restored under changed settings."""

from collections import Counter
from typing import Annotated, Any, Literal

from msgspec.structs import replace
from pydantic import Field, model_validator

from gradwire.dtypes import BY_NAME, CODES, NAMES, is_float
from gradwire.errors import Conflict, Invalid
from gradwire_workers.commands import averaged, checks, lifecycle, origin, parameters, requests, stamps
from gradwire_workers.commands.decision import Decision, Request
from gradwire_workers.commands.federated import budget
from gradwire_workers.commands.messages import Reply
from gradwire_workers.federation.accounting import Charge
from gradwire_workers.federation.options import LARGEST_CLIP_NORM, LARGEST_NOISE
from gradwire_workers.rules import Progress
from gradwire_workers.runtime.schema import Count, Model, NonNegative, one_of, quoted
from gradwire_workers.session import kept
from gradwire_workers.session.arrays import MODEL
from gradwire_workers.session.effects.average import DropAverages
from gradwire_workers.session.effects.step import Assign, Clear
from gradwire_workers.session.policy import Policy
from gradwire_workers.session.settings import Changes, StoredSettings
from gradwire_workers.session.state import FORMAT, Round, Session, TensorInfo


class TensorProgress(Model):
    steps: Count = 0
    memory: dict[str, float] = Field({}, description="Numbers that the rule carries from step to step.")


class Released(Model):
    noise_multiplier: NonNegative
    rate: float = Field(1.0, gt=0, le=1, description="At which their clients were drawn in secret.")
    rounds: Annotated[int, Field(ge=1, lt=2**53)]


class Checkpoint(Model):
    """The metadata of a checkpoint. Untagged tensors are the parameters, and `@state/SLOT/NAME` the state."""

    format: Literal[1, 2]
    settings: StoredSettings
    version: Count = 0
    step: Count = 0
    dtypes: dict[str, Annotated[str, one_of(BY_NAME)]] = Field(
        {}, description="The narrow parameters, such as 16-bit ones. The file holds their float32 masters."
    )
    progress: dict[str, TensorProgress] = {}
    schedule_memory: dict[str, float] = {}
    privacy_spent: list[Released] = Field([], description="The federated rounds that shaped the parameters.")
    adapted_clip_norm: Annotated[float, Field(gt=0, le=2 * LARGEST_CLIP_NORM)] | None = None
    found_noise: Annotated[float, Field(gt=0, le=LARGEST_NOISE)] | None = None
    rounds: Count = Field(0, description="Rounds that ended. The open one is never in a checkpoint.")
    changes: Changes | None = Field(None, description="Settings to change while restoring, as a fork does.")

    @model_validator(mode="before")
    @classmethod
    def _is_checkpoint(cls, given: Any) -> Any:
        if "format" not in given:
            raise ValueError("this file is not a checkpoint; a model's own file is PUT to /parameters")
        if isinstance(given["format"], int) and given["format"] > FORMAT:
            raise ValueError(f"this checkpoint has format {given['format']}, which needs a newer gradwire")
        return {**given, "settings": stamps.renewed(given["settings"])} if "settings" in given else given


class Load(Checkpoint):
    """A checkpoint, and what the session that takes it must be."""

    base_version: requests.BaseVersion = None
    session_id: requests.SessionId = None


def export(session: Session, request: Request[Any], _: dict[str, Any]) -> Reply:
    checks.require_same(session, request.command.session_id)
    fields = {
        "format": FORMAT,
        "settings": session.policy.settings.model_dump(mode="json"),
        "version": session.version,
        "step": session.step,
        "dtypes": {name: NAMES[t.dtype] for name, t in session.tensors.items() if t.dtype != t.master},
        "progress": {
            name: {"steps": p.steps, "memory": dict(p.memory)} for name, p in session.progress.items()
        },
        "schedule_memory": session.schedule_memory,
        "privacy_spent": [Charge.of_key(key)._asdict() | {"rounds": n} for key, n in session.spent.items()],
        "adapted_clip_norm": session.adapted_clip_norm,
        "found_noise": session.found_noise,
        "rounds": session.round.number - 1,
    }
    arrays = request.arrays
    return Reply(200, {}, arrays.export(fields, {field: arrays[field] for field in MODEL})[0])


def restore(existing: Session | None, request: Request[Checkpoint]) -> Decision:
    """Makes a new session from a checkpoint."""
    file = request.fields
    session = _filled(lifecycle.begin(Policy(file.settings), request.now), request)
    session = kept.from_now_on(replace(session, version=file.version, round=Round(file.rounds + 1)))
    decision = Decision(
        session, [Assign("parameters"), Assign("state")], status=201, history={"step": file.step}
    )
    if file.changes:
        _fork(decision, request, session.policy.changed(file.changes, new_rule=True))
        decision.note(step=decision.session.step)
    if existing and request.command.if_exists == "replace" and budget.has_budget(existing):
        decision.session = budget.carried_over(existing, decision.session)
    decision.session = _checked(decision.session, request)
    return lifecycle.apply_if_exists(existing, request, decision, decision.session.policy.settings)


def load(session: Session, request: Request[Load]) -> Decision:
    """Puts a checkpoint's tensors, state and optimizer into a session, as its next version."""
    file = request.fields
    checks.require_same(session, file.session_id)
    checks.staleness(session, file.base_version, 0)
    if session.policy.settings.federation:
        raise Conflict("a federated session cannot load a checkpoint; restore it as a new session")
    if file.changes:
        raise Invalid("changes are for a checkpoint that makes a new session")
    optimizer = {"optimizer": file.settings.optimizer, "groups": file.settings.groups}
    policy = Policy(session.policy.settings.model_copy(update=optimizer))
    emptied = replace(session, settings=policy.text, tensors={}, version=session.version + 1)
    loaded = _checked(_filled(emptied, request), request)
    return Decision(loaded, [Clear(), Assign("parameters"), Assign("state")], history={"step": loaded.step})


def _checked(session: Session, request: Request[Any]) -> Session:
    session = parameters.accept(session, request, add=False)
    parameters.require_finite(session, request.inputs, "state")
    return session


def _filled(empty: Session, request: Request[Any]) -> Session:
    """A session that has no tensors, with the checkpoint's tensors and progress."""
    file = request.fields
    given = request.inputs["parameters"]
    state = request.inputs["state"]
    dtypes = {name: tensor.dtype for name, tensor in given.items()}
    for name, dtype in file.dtypes.items():
        master = TensorInfo(CODES[BY_NAME[dtype]], (), False, 0).master
        if name not in dtypes or dtypes[name] != master:
            raise Invalid(f"dtypes names {quoted(name)}, which is not a {master} tensor of the file")
        dtypes[name] = BY_NAME[dtype]
    session = parameters.declare(empty, request, dtypes)
    for name in file.progress:
        session.info("progress", name)
    progress = {name: Progress(p.steps, tuple(p.memory.items())) for name, p in file.progress.items()}
    session = replace(session, step=file.step, progress=progress, schedule_memory=file.schedule_memory)
    spent = Counter(session.spent)
    for released in file.privacy_spent:
        spent[Charge(released.noise_multiplier, released.rate).key()] += released.rounds
    session = replace(
        session, spent=dict(spent), adapted_clip_norm=file.adapted_clip_norm, found_noise=file.found_noise
    )
    for key, tensor in state.items():
        slot, _, name = key.partition("/")
        info = session.info("state", name)
        if info.buffer or not is_float(tensor.dtype):
            raise Invalid(f"state {quoted(key)} must be a float tensor, and belong to one that is optimized")
        # A slot that the rule lacks now may have come with one step's overrides, such as momentum.
        known = session.policy.rules[info.group].slots(info.shape).get(slot)
        checks.fit_shape(request.inputs, "state", key, known.shape if known else info.shape)
    return session


def _fork(decision: Decision, request: Request[Checkpoint], policy: Policy) -> None:
    session, moved = lifecycle.reconfigured(decision.session, policy)
    session = budget.forked(decision.session, session)
    if averaged.is_switched(decision.session, session):
        decision.effects.append(DropAverages())
    decision.session = replace(session, origin=origin.digest(policy))
    if not moved:
        return
    progress = {name: session.progress[name] for name in session.progress.keys() - moved}
    # With no state left, counting starts again: some presets take their bias correction from this count.
    restart: dict[str, Any] = {} if progress else {"step": 0, "schedule_memory": {}}
    decision.session = replace(decision.session, progress=progress, **restart)
    state = request.inputs["state"]
    for key in [key for key in state if key.partition("/")[2] not in progress]:
        del state[key]
    request.inputs.altered = True
