"""From what a user wrote to a resolved rule or schedule."""

import inspect
from collections.abc import Collection, Mapping
from functools import lru_cache
from types import ModuleType
from typing import Any

import msgspec

from gradwire.errors import Invalid
from gradwire_workers.rules import optimizers, schedules
from gradwire_workers.rules.rule import Name, Rule
from gradwire_workers.rules.schedule_base import Schedule
from gradwire_workers.rules.spellings import respelled
from gradwire_workers.runtime.discovery import modules_in
from gradwire_workers.runtime.schema import quoted, suggestion, unboxed

# What a library does in all of its optimizers.
CONVENTIONS: dict[str, dict[str, Any]] = {
    "torch": {"clip_eps": 1e-6},
    "torch_optimizer": {"clip_eps": 1e-6},
    "authors": {"clip_eps": 1e-6},
    "optax": {"step_count": "shared"},
    "keras": {"step_count": "shared", "decoupled_weight_decay": True},
    "flower": {"step_count": "shared"},
}


def _classes(*modules: ModuleType) -> list[Any]:
    found = (kind for module in modules for kind in vars(module).values())
    return [kind for kind in found if inspect.isclass(kind) and "names" in vars(kind)]


_MODULES = modules_in(optimizers.__name__)
RULES: dict[str, tuple[type[Rule], Name]] = {
    name.name: (kind, name) for kind in _classes(*_MODULES) for name in kind.names
}
SCHEDULES: dict[str, type[Schedule]] = {name: kind for kind in _classes(schedules) for name in kind.names}


def _choose(given: object, known: Collection[str], where: str, problem: str) -> str:
    given = unboxed(given)
    if not isinstance(given, str):
        raise Invalid(f"{where}: must be one of {', '.join(known)}")
    if given.lower() not in known:
        raise Invalid(f"{where}: {problem} {quoted(given)}; {suggestion(given, known)}")
    return given.lower()


def _name(settings: object, known: Collection[str], where: str, kind: str) -> str:
    if not isinstance(settings, Mapping):
        raise Invalid(f"{where}: must be an object with the {kind}'s name and settings")
    return _choose(settings.get("name"), known, f"{where}.name", f"unknown {kind}")


def resolve(settings: Mapping[str, Any], where: str = "optimizer") -> Rule:
    """The rule that `settings` name, with its preset filling whatever they leave out."""
    name = _name(settings, RULES, where, "optimizer")
    kind, offer = RULES[name]
    preset = next(iter(offer.presets))
    if settings.get("preset") is not None:
        preset = _choose(settings["preset"], offer.presets, f"{where}.preset", f"{name} has no preset")
    defaults = CONVENTIONS.get(preset, {}) | offer.presets[preset]
    identity = {"name": name, "preset": preset}
    present = {field: info.default for field, info in kind.model_fields.items()} | defaults | identity
    return kind.parse({**defaults, **respelled(settings, present, where), **identity}, where)


def resolve_schedule(settings: Mapping[str, Any], where: str = "schedule") -> Schedule:
    name = _name(settings, SCHEDULES, where, "schedule")
    return SCHEDULES[name].parse({**settings, "name": name}, where)


@lru_cache(maxsize=4096)
def from_key(key: str) -> Rule:
    return resolve(msgspec.json.decode(key))


def _schema(kind: type[Rule | Schedule], name: str, defaults: Mapping[str, Any]) -> dict[str, Any]:
    schema = kind.model_json_schema()
    for field, value in defaults.items():
        schema["properties"][field]["default"] = value
    schema["properties"]["name"] = {"type": "string", "const": name}
    schema["required"] = [field for field in schema["required"] if field == "name" or field not in defaults]
    return schema


def catalog() -> list[dict[str, Any]]:
    """Every rule: its resolved settings under each preset, the default first, and their JSON schema."""
    entries = []
    for name, (kind, offer) in sorted(RULES.items()):
        presets = {preset: resolve({"name": name, "preset": preset}).settings() for preset in offer.presets}
        schema = _schema(kind, name, next(iter(presets.values())))
        schema["properties"]["preset"]["enum"] = list(presets)
        entries.append({"name": name, "summary": offer.summary, "presets": presets, "schema": schema})
    return entries


def schedule_catalog() -> list[dict[str, Any]]:
    return [
        {
            "name": name,
            "summary": inspect.cleandoc(kind.__doc__ or "").splitlines()[0],
            "schema": _schema(kind, name, {}),
        }
        for name, kind in SCHEDULES.items()
    ]
