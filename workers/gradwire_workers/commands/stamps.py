"""A checkpoint has no log to replay, so it may go on under another version of its plug-ins."""

from typing import Any

from gradwire_workers.federation.plugged import AGGREGATOR_PLUGINS
from gradwire_workers.rules.registry import RULE_PLUGINS
from gradwire_workers.runtime.plugins import STAMP, Plugins


def renewed(settings: Any) -> Any:
    """A checkpoint's settings, which nothing has validated yet, with the stamps of the installed versions."""
    settings = _within(settings, "optimizer", RULE_PLUGINS)
    if not isinstance(settings, dict):
        return settings
    if isinstance(settings.get("groups"), list):
        settings = settings | {
            "groups": [_within(group, "optimizer", RULE_PLUGINS) for group in settings["groups"]]
        }
    if "federation" in settings:
        settings = settings | {
            "federation": _within(settings["federation"], "aggregator", AGGREGATOR_PLUGINS)
        }
    return settings


def _within(owner: Any, key: str, plugins: Plugins[Any]) -> Any:
    own = owner.get(key) if isinstance(owner, dict) else None
    if not isinstance(own, dict) or not isinstance(own.get(STAMP), str):
        return owner
    stamp = plugins.stamp(str(own.get("name")))
    # A stamp starts with its package. Another package's class of the same name is another rule.
    if stamp is None or stamp.partition(" ")[0] != own[STAMP].partition(" ")[0]:
        return owner
    return owner | {key: own | {STAMP: stamp}}
