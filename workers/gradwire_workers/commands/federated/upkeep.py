"""What must follow from any write to a federated session: its draw, its budget and its round's config."""

import json

from msgspec.structs import replace

from gradwire_workers.commands.federated import budget, sampling
from gradwire_workers.commands.federated.quorum import cohort_of
from gradwire_workers.session.state import Session


def followed(before: Session, after: Session) -> Session:
    """`before` is empty for a session that the write creates."""
    was_federated = bool(before.settings and before.policy.settings.federation)
    if not (was_federated or after.policy.settings.federation) or _is_same_round(before, after):
        return after
    if after.secure_keys and not after.participants and _undoes_secure_round(before, after):
        # Its members have trained for nothing, as in a plain round. Their keys are never used again.
        after = after.with_empty_round(after.round.number + 1)
        after = replace(after, draw=None)
    after = sampling.followed(before, after)
    after = budget.reckoned(before, _with_round_config(before, after))
    if after.is_budget_spent and after.is_round_open and not after.participants:
        return after.with_empty_round(after.round.number)  # Its clock stops, so that it never closes.
    return after


def _is_same_round(before: Session, after: Session) -> bool:
    """A quick test, since every contribution comes by."""
    return (
        after.settings == before.settings
        and after.version == before.version
        and after.round.number == before.round.number
        and after.tensors is before.tensors
        and after.cohort is before.cohort
        and after.draw is before.draw
        and after.spent is before.spent
    )


def _undoes_secure_round(before: Session, after: Session) -> bool:
    old = before.federation()
    new = after.policy.settings.federation
    if new is None or after.version != before.version or after.tensors != before.tensors:
        return True
    ignored = {"config": None, "deadline_s": None}
    has_other_settings = old.model_copy(update=ignored) != new.model_copy(update=ignored)
    return has_other_settings or cohort_of(before) != cohort_of(after)


def _with_round_config(before: Session, after: Session) -> Session:
    """All of one round's sites get the same config."""
    if not (before.is_round_open and after.is_round_open) or after.round_config is not None:
        return after
    config = before.federation().config
    return after if config == after.federation().config else replace(after, round_config=json.dumps(config))
