"""Update rules and schedules: their settings, and their arithmetic, written once for every backend."""

from gradwire_workers.rules.registry import catalog, from_key, resolve, resolve_schedule, schedule_catalog
from gradwire_workers.rules.rule import Progress, Rule, Slot
from gradwire_workers.rules.schedule_base import Schedule

__all__ = [
    "Progress",
    "Rule",
    "Schedule",
    "Slot",
    "catalog",
    "from_key",
    "resolve",
    "resolve_schedule",
    "schedule_catalog",
]
