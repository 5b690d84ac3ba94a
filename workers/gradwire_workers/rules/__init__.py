"""Update rules and schedules: their settings, and their arithmetic, written once for every backend."""

from .registry import catalog, from_key, resolve, resolve_schedule, schedule_catalog, schedule_from_key
from .rule import Progress, Rule, Slot
from .schedule import Schedule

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
    "schedule_from_key",
]
