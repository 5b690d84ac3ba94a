"""What a session's rounds cost in privacy, and the budget that ends them."""

import math
from typing import Any

from msgspec.structs import replace

from gradwire.errors import BudgetSpent, Conflict, Invalid
from gradwire_workers.commands.federated.quorum import charged_rate, is_secret
from gradwire_workers.federation import accounting
from gradwire_workers.federation.accounting import Charge
from gradwire_workers.federation.options import Privacy
from gradwire_workers.session.policy import Policy
from gradwire_workers.session.state import Session

_INSTALL = "install gradwire[privacy] on the workers"


def privacy_of(session: Session) -> Privacy | None:
    federation = session.policy.settings.federation if session.settings else None
    return federation.privacy if federation else None


def has_budget(session: Session) -> bool:
    private = privacy_of(session)
    return private is not None and private.max_epsilon is not None


def noise_of(session: Session) -> float:
    private = privacy_of(session)
    return (private and private.noise_multiplier) or session.found_noise or 0.0


def clip_norm_of(session: Session, private: Privacy) -> float:
    assert private.clip_norm
    return session.adapted_clip_norm or private.clip_norm


def _charge_of(session: Session) -> Charge:
    return Charge(noise_of(session), charged_rate(session))


def charged(session: Session) -> Session:
    """The session with its open round paid for."""
    return replace(session, spent=accounting.spend(session.spent, _charge_of(session)))


def forfeited(session: Session) -> Session:
    """The session as it gives up its draw. A secret one is paid for, so there is no free second draw."""
    return charged(session) if is_secret(session) and not session.is_budget_spent else session


def require_left(session: Session) -> None:
    private = privacy_of(session)
    if private and session.is_budget_spent:
        raise BudgetSpent(
            f"the privacy budget is spent: after {sum(session.spent.values())} round(s), one more would take "
            f"epsilon past {private.max_epsilon}",
            version=session.version,
        )


def require_kept(before: Session, after: Policy) -> None:
    """Refuses settings that would loosen the session's budget."""
    old = privacy_of(before)
    if old is None or old.max_epsilon is None:
        return
    new = after.settings.federation.privacy if after.settings.federation else None
    if new is None or (new.max_epsilon or math.inf) > old.max_epsilon:
        raise Conflict(
            f"privacy.max_epsilon is {old.max_epsilon}; it can be lowered, never raised or removed"
        )
    if new.delta != old.delta:
        raise Conflict(f"privacy.delta is part of the budget, and stays {old.delta}")


def carried_over(replaced: Session, restored: Session) -> Session:
    """`restored`, as it may take another's place: going back must not make privacy available again."""
    require_kept(replaced, restored.policy)
    return replace(restored, spent=accounting.most_of(restored.spent, forfeited(replaced).spent))


def as_of_now(past: Session, present: Session) -> Session:
    """A kept version to export. Whoever has seen the present must not get to spend its privacy again."""
    past = replace(past, spent=present.spent)
    if not has_budget(present):
        return past
    settings = past.policy.settings.model_copy(update={"federation": present.federation()})
    return replace(past, settings=Policy(settings).text, found_noise=present.found_noise)


def forked(source: Session, fork: Session) -> Session:
    """The fork, without what was worked out for settings that it has changed."""
    require_kept(source, fork.policy)
    old = privacy_of(source)
    new = privacy_of(fork)
    if old and new and old.clip_norm != new.clip_norm:
        fork = replace(fork, adapted_clip_norm=None)
    if old and new and _plan_of(source) != _plan_of(fork):
        fork = replace(fork, found_noise=None)
    return fork


def reckoned(before: Session, after: Session) -> Session:
    """`after`, with the noise and the verdict on the budget that its settings and spending call for."""
    old = privacy_of(before)
    private = privacy_of(after)
    if private is None or not private.adaptive_clip or (old and old.clip_norm != private.clip_norm):
        after = replace(after, adapted_clip_norm=None)
    if private is None or private.max_epsilon is None:
        return _checked(replace(after, found_noise=None, is_budget_spent=False))
    is_new = old is None or _plan_of(before) != _plan_of(after)
    brings_noise = old is None and private.rounds and after.found_noise  # As a checkpoint does.
    try:
        if is_new and not brings_noise:
            after = replace(after, found_noise=_find_noise(after, private))
        after = replace(after, is_budget_spent=_would_overspend(after, private))
    except ImportError:
        if is_new:
            raise Invalid(f"privacy.max_epsilon needs the accountant; {_INSTALL}") from None
        return replace(after, is_budget_spent=True)
    _require_affordable(before, after, private)
    return _checked(after)


def _checked(session: Session) -> Session:
    private = privacy_of(session)
    count_noise = private and private.adaptive_clip and private.adaptive_clip.count_noise
    if count_noise and 2 * count_noise <= noise_of(session):
        raise Invalid(
            f"federation.privacy.adaptive_clip.count_noise must be above half the noise multiplier, which is "
            f"{noise_of(session):.4g}, or the count alone would cost more than a round may"
        )
    return session


def _plan_of(session: Session) -> tuple[object, ...]:
    """All the settings that the noise for `privacy.rounds` depends on."""
    private = privacy_of(session)
    assert private
    return private.max_epsilon, private.rounds, private.delta, _usual_rate(session)


def _usual_rate(session: Session) -> float:
    federation = session.federation()
    return (federation.draws_in_secret and federation.sample and federation.sample.rate) or 1.0


def _find_noise(session: Session, private: Privacy) -> float | None:
    left = (private.rounds or 0) - sum(session.spent.values())
    if left <= 0 or private.max_epsilon is None:
        return None
    return accounting.least_noise(
        session.spent, _usual_rate(session), left, private.max_epsilon, private.delta
    )


def _would_overspend(session: Session, private: Privacy) -> bool:
    assert private.max_epsilon
    if private.rounds and sum(session.spent.values()) >= private.rounds:
        return True
    return accounting.epsilon(charged(session).spent, private.delta) > private.max_epsilon


def _require_affordable(before: Session, after: Session, private: Privacy) -> None:
    """Refuses a change that makes the next round dearer than the budget allows, as less noise would."""
    old = privacy_of(before)
    if not old or old.max_epsilon != private.max_epsilon or before.round.number != after.round.number:
        return
    if after.is_budget_spent and not before.is_budget_spent and _charge_of(before) != _charge_of(after):
        raise BudgetSpent(
            f"with this change the next round would take epsilon past {private.max_epsilon}",
            version=before.version,
        )


def describe(session: Session) -> dict[str, Any] | None:
    """The status's `privacy`. It assumes that a client came whenever it was asked."""
    private = privacy_of(session)
    if private is None:
        return None
    spent = session.spent
    note = "rounds were released with little or no noise, so nothing bounds epsilon"
    try:
        epsilon = accounting.epsilon(spent, private.delta)
        unsampled = accounting.epsilon_unsampled(spent, private.delta)
    except ImportError:
        epsilon = math.inf
        unsampled = math.inf
        note = f"{_INSTALL} to see epsilon"
    return {
        "epsilon": epsilon if math.isfinite(epsilon) else None,
        "epsilon_unsampled": unsampled if math.isfinite(unsampled) else None,
        "max_epsilon": private.max_epsilon,
        "budget_spent": session.is_budget_spent,
        "delta": private.delta,
        "clip_norm": clip_norm_of(session, private),
        "noise_multiplier": noise_of(session),
        "rounds": sum(spent.values()),
        "unnoised_rounds": sum(n for key, n in spent.items() if not Charge.of_key(key).noise_multiplier),
        "note": None if math.isfinite(epsilon) else note,
    }
