"""Deciding an optimizer step."""

import math
from typing import Any

from msgspec.structs import replace

from gradwire import codec
from gradwire.dtypes import BY_NAME, CODES, is_float
from gradwire.errors import Conflict, Invalid, Stale
from gradwire_workers.commands import checks, clipping, parameters, requests
from gradwire_workers.commands.decision import Decision, Request
from gradwire_workers.commands.messages import Reply
from gradwire_workers.rules import Progress, Rule
from gradwire_workers.runtime.schema import quoted
from gradwire_workers.session.arrays import Inputs
from gradwire_workers.session.effects.backlog import Recall
from gradwire_workers.session.effects.step import Assign, Step, TensorGroup
from gradwire_workers.session.policy import step_matcher
from gradwire_workers.session.state import Session
from gradwire_workers.session.strip import Strip

_UNSTEPPED = Progress()


def decide(session: Session, request: Request[requests.Step]) -> Decision:
    fields = request.fields
    inputs = request.inputs
    checks.require_same(session, fields.session_id)
    if not inputs["gradients"]:
        raise Invalid('gradients is empty; send at least one, as in {"gradients": {"w": [0.5, -1]}}')
    checks.require_no_round(session)
    stale = checks.staleness(session, fields.base_version, session.policy.settings.max_staleness)
    # A buffer holds no step of anyone's, so the last writer's value may stand.
    if stale and not all(session.info("parameters", name).buffer for name in inputs["parameters"]):
        raise Stale(
            f"this step replaces parameters, which would erase the {stale} version(s) written since its "
            "base_version; read the parameters again, and make the change to those",
            version=session.version,
        )
    if inputs["parameters"]:
        session = parameters.accept(session, request, add=False)
    strip = request.arrays.strip_for(session, inputs)
    if not strip:  # A strip's layout has passed these checks before.
        _check_gradients(session, inputs)
    decision = plan(session, inputs, fields, stale, strip)
    if inputs["parameters"]:
        reply_code = CODES[BY_NAME[fields.dtype]] if fields.dtype else None
        decision.effects.insert(0, Assign("parameters", echo=True, reply_code=reply_code))
    if stale:
        decision.note(staleness=stale)
    return decision


def reply(session: Session, request: Request[requests.Step], fields: dict[str, Any]) -> Reply:
    if request.command.minimal:
        return Reply(200, fields, codec.pack(fields, {}))
    strip = request.arrays.strip_for(session, request.inputs)
    if strip and not request.fields.dtype:
        return Reply(200, fields, strip.export(fields, request.arrays["parameters"]))
    if fields.get("replayed"):
        _require_still_held(session, request.inputs)
    return parameters.reply_with(session, request, fields, request.inputs["gradients"], request.fields.dtype)


def _require_still_held(session: Session, inputs: Inputs) -> None:
    """A repeat's reply holds the step's tensors and rows, which a load since then may have removed."""
    try:
        for name in inputs["gradients"]:
            session.info("gradients", name)
        for name, rows in inputs["rows"].items():
            checks.row_indices(name, rows, session.tensors[name].shape)
    except Invalid:
        raise Conflict(
            "this step was applied, and a checkpoint with other tensors was then loaded; "
            "read the parameters again"
        ) from None


def plan(
    session: Session, inputs: Inputs, fields: requests.Step, staleness: int = 0, strip: Strip | None = None
) -> Decision:
    """The step that applies the gradients in `inputs`, whose names and shapes are right."""
    policy = session.policy
    settings = policy.settings
    k = session.step
    factor = policy.schedule.factor(k, session.schedule_memory) if policy.schedule else 1.0
    damping = (1 + staleness) ** -settings.staleness_exponent

    def rule_of(group: int, extra: int | None) -> tuple[Rule, float]:
        """The rule, and its rate before `lr_scale`."""
        rule, as_given = policy.for_step(
            group, k, fields.optimizer, None if extra is None else fields.groups[extra]
        )
        return rule, rule.lr * damping * (1.0 if as_given else factor)

    base_rule, unscaled_lr = rule_of(0, None)
    base_lr = unscaled_lr * settings.lr_scale
    if not math.isfinite(base_lr):
        raise Invalid(f"the schedule and lr_scale make the rate {base_lr} at step {k + 1}; change them")
    tensor_groups = []
    progress = dict(session.progress)
    for (group, extra, before), names in _alike(session, inputs, fields).items():
        rule, lr = (base_rule, unscaled_lr) if (group, extra) == (0, None) else rule_of(group, extra)
        sparse = inputs["rows"].keys() & names if rule.has_stages else ()
        if sparse:
            which = f"cautious {rule.name}" if rule.is_cautious else rule.name
            raise Invalid(
                f"rows {quoted(min(sparse))}: {which} works on whole tensors; send a dense gradient"
            )
        scalars, after = rule.plan(before, k + 1, lr * settings.lr_scale)
        tensor_groups.append(TensorGroup(rule.key, scalars, names))
        progress.update(dict.fromkeys(names, after))

    norm, scales = clipping.factors(session, inputs, base_rule.clip_eps, strip)
    effect = Step(tensor_groups, settings.clip.value if settings.clip else None, scales)
    if noise := settings.noise:
        effect.noise_sigma = math.sqrt(noise.scale / (1 + k) ** noise.decay)
        effect.noise_seed = (noise.seed, k)
    if settings.ema:
        effect.average_share = 1 - settings.ema.decay
    outcome = {"lr": base_lr, "gradient_norm": norm}
    history: dict[str, Any] = {"step": k + 1, **outcome}
    if fields.metrics:
        history["metrics"] = fields.metrics
    stepped = replace(
        observe(session, fields.metrics),
        version=session.version + 1,
        step=k + 1,
        progress=progress,
        script_lr=unscaled_lr if settings.script_owns_lr or _gives_rate(fields) else None,
    )
    decision = Decision(stepped, [effect], outcome=outcome, history=history)
    if policy.delay_tolerant:
        names = [n for n in inputs["gradients"] if policy.rules[session.tensors[n].group].delay_tolerant]
        decision.effects.insert(0, Recall(names, session.version, staleness, settings.max_staleness))
    return decision


def _gives_rate(fields: requests.Step) -> bool:
    return "lr" in fields.optimizer or any("lr" in group.optimizer for group in fields.groups)


def _alike(
    session: Session, inputs: Inputs, fields: requests.Step
) -> dict[tuple[int, int | None, Progress], list[str]]:
    """The tensors that take the same update: by their group, the step's own group, and their progress."""
    group_of = step_matcher(fields.groups, session.tensors) if fields.groups else None
    alike: dict[tuple[int, int | None, Progress], list[str]] = {}
    for name in inputs["gradients"]:
        extra = group_of(name) if group_of else None
        key = (session.tensors[name].group, extra, session.progress.get(name, _UNSTEPPED))
        alike.setdefault(key, []).append(name)
    return alike


def observe(session: Session, metrics: dict[str, float | None]) -> Session:
    """Shows posted metrics to the schedule."""
    schedule = session.policy.schedule
    if schedule and metrics:
        return replace(session, schedule_memory=dict(schedule.observe(session.schedule_memory, metrics)))
    return session


def _check_gradients(session: Session, inputs: Inputs) -> None:
    gradients = inputs["gradients"]
    rows = inputs["rows"]
    if unused := rows.keys() - gradients.keys():
        raise Invalid(f"rows names {quoted(min(unused))}, which has no gradient")
    for name, gradient in gradients.items():
        info = session.info("gradients", name)
        if info.buffer:
            raise Invalid(
                f"gradients {quoted(name)}: that tensor is a buffer, by its dtype or the `buffers` setting, "
                "and is never optimized; set it through `parameters`"
            )
        if info.frozen:
            raise Invalid(
                f"gradients {quoted(name)}: that tensor is frozen; take it out of the `frozen` setting"
            )
        if not is_float(gradient.dtype):
            raise Invalid(f"gradients {quoted(name)} has dtype {gradient.dtype}; use a float dtype")
        shape = info.shape
        if name in rows:
            shape = (len(checks.row_indices(name, rows[name], shape)), *shape[1:])
        checks.fit_shape(inputs, "gradients", name, shape)
