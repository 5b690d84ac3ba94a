"""Whether a request to create a session asks for the settings of the one that has the name."""

import json

import xxhash

from gradwire_workers.session.policy import Policy
from gradwire_workers.session.settings import BATCH_NORM_BUFFERS, Settings
from gradwire_workers.session.state import Session

# Settings that format 1 lacked, as it behaved. They join a digest only if they differ, so stored ones match.
_LATER_SETTINGS: dict[str, object] = {
    "frozen": None,
    "default_buffers": False,
    "lr_scale": 1,
    "script_owns_lr": False,
    "metadata": None,
    "tied": {},
    "keep": None,
    "ttl_s": None,
    "ema": None,
}
_LATER_IN_FEDERATION = (
    *("config", "max_weight", "max_update_norm", "sample", "secure"),
    *("max_epsilon", "rounds", "adaptive_clip"),
)


def digest(policy: Policy) -> str:
    """What a session keeps of its first settings, which later changes would otherwise hide."""
    shown = {name: value for name, value in policy.shown().items() if _LATER_SETTINGS.get(name, ...) != value}
    for part in (shown["federation"], shown["federation"] and shown["federation"]["privacy"]):
        for name in _LATER_IN_FEDERATION:
            if part and part.get(name) is None:
                part.pop(name, None)
    for owner in (shown, *shown["groups"]):
        if owner["optimizer"].get("cautious") is False:  # It too came later.
            del owner["optimizer"]["cautious"]
    return xxhash.xxh3_128_hexdigest(json.dumps(shown).encode())


def differences(existing: Session, asked: Settings) -> list[str]:
    """The settings in which `asked` differs from the session: none if it fits its first or present ones."""
    present = existing.policy.shown()
    readings = [asked]
    if existing.created_in_format == 1:
        readings.append(_with_defaults_of_format_1(asked))
    differing = []
    for policy in map(Policy, readings):
        differing = [name for name, value in policy.shown().items() if present[name] != value]
        if not differing or digest(policy) == existing.origin:
            return []
    return differing


def _with_defaults_of_format_1(asked: Settings) -> Settings:
    """What the same request made when the session was created. A stored session keeps its settings."""
    buffers = asked.buffers if "buffers" in asked.model_fields_set else BATCH_NORM_BUFFERS
    federation = asked.federation
    if federation and federation.traits.gathers and federation.min_clients is None:
        federation = federation.model_copy(update={"min_clients": 1})
    then = {
        "buffers": buffers,
        "default_buffers": False,
        "frozen": None,
        "tied": {},
        "federation": federation,
    }
    return asked.model_copy(update=then)
