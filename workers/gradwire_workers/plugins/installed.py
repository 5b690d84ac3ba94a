"""The plug-ins of this process."""

from typing import Any

from gradwire_workers.federation.plugged import AGGREGATOR_PLUGINS
from gradwire_workers.rules.registry import RULE_PLUGINS
from gradwire_workers.runtime.plugins import Plugins

GROUPS: tuple[Plugins[Any], ...] = (RULE_PLUGINS, AGGREGATOR_PLUGINS)


def installed() -> list[str]:
    """Loads them all, and gives a line about each."""
    lines = []
    for group in GROUPS:
        lines += [f"{name} ({group.stamp(name)})" for name in group.working]
        lines += [f"{name} is left out, since {reason}" for name, reason in group.broken.items()]
    return lines
