"""From what a user wrote to a resolved rule or schedule."""

import inspect
import json
from collections.abc import Collection, Mapping
from functools import cache, lru_cache
from types import ModuleType
from typing import Any

import msgspec

from gradwire.errors import Invalid
from gradwire_workers.rules import optimizers, schedules
from gradwire_workers.rules.guarded import guarded
from gradwire_workers.rules.rule import Name, Rule
from gradwire_workers.rules.schedule_base import Schedule
from gradwire_workers.rules.spellings import respelled
from gradwire_workers.runtime.discovery import modules_in
from gradwire_workers.runtime.plugins import STAMP, Plugins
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


def _require_object(settings: object, where: str, kind: str) -> None:
    if not isinstance(settings, Mapping):
        raise Invalid(f"{where}: must be an object with the {kind}'s name and settings")


def _offer(kind: type[Rule], name: str) -> Name:
    for offer in kind.names:
        if offer.name == name:
            return offer
    raise ValueError(f"the `names` of {kind.__name__} lack {name!r}, the name of its entry point")


def _prepared(name: str, kind: type[Rule]) -> type[Rule]:
    """A plug-in's rule, if it can be listed: one that cannot would fail the catalog and each heartbeat."""
    entry = catalog_entry(kind, _offer(kind, name))
    json.dumps(entry, allow_nan=False)
    msgspec.msgpack.encode(entry)
    return guarded(kind)


RULE_PLUGINS = Plugins("gradwire.rules", Rule, RULES, _prepared)


def _every_rule() -> dict[str, tuple[type[Rule], Name]]:
    return RULES | {name: (kind, _offer(kind, name)) for name, kind in RULE_PLUGINS.working.items()}


def resolve(settings: Mapping[str, Any], where: str = "optimizer") -> Rule:
    """The rule that `settings` name, with its preset filling whatever they leave out."""
    _require_object(settings, where, "optimizer")
    given = settings.get("name")
    if plugin := RULE_PLUGINS.find(given, settings.get(STAMP), where):
        return resolve_as(plugin, _offer(plugin, unboxed(given).lower()), settings, where)
    known = RULES if isinstance(given, str) and given in RULES else _every_rule()
    return resolve_as(*known[_choose(given, known, f"{where}.name", "unknown optimizer")], settings, where)


def resolve_as(kind: type[Rule], offer: Name, settings: Mapping[str, Any], where: str = "optimizer") -> Rule:
    name = offer.name
    preset = next(iter(offer.presets))
    if settings.get("preset") is not None:
        preset = _choose(settings["preset"], offer.presets, f"{where}.preset", f"{name} has no preset")
    defaults = CONVENTIONS.get(preset, {}) | offer.presets[preset]
    identity = {"name": name, "preset": preset}
    present = {field: info.default for field, info in kind.model_fields.items()} | defaults | identity
    return kind.parse({**defaults, **respelled(settings, present, where), **identity}, where)


def resolve_schedule(settings: Mapping[str, Any], where: str = "schedule") -> Schedule:
    _require_object(settings, where, "schedule")
    name = _choose(settings.get("name"), SCHEDULES, f"{where}.name", "unknown schedule")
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


def catalog_entry(kind: type[Rule], offer: Name) -> dict[str, Any]:
    """A rule's resolved settings under each preset, the default first, and their JSON schema."""
    presets = {preset: resolve_as(kind, offer, {"preset": preset}).settings() for preset in offer.presets}
    schema = _schema(kind, offer.name, next(iter(presets.values())))
    schema["properties"]["preset"]["enum"] = list(presets)
    return {"name": offer.name, "summary": offer.summary, "presets": presets, "schema": schema}


def catalog() -> list[dict[str, Any]]:
    rules = _every_rule()
    return [catalog_entry(*rules[name]) for name in sorted(rules)]


@cache
def plugin_catalog() -> list[dict[str, Any]]:
    return [catalog_entry(kind, _offer(kind, name)) for name, kind in RULE_PLUGINS.working.items()]


def schedule_catalog() -> list[dict[str, Any]]:
    return [
        {
            "name": name,
            "summary": inspect.cleandoc(kind.__doc__ or "").splitlines()[0],
            "schema": _schema(kind, name, {}),
        }
        for name, kind in SCHEDULES.items()
    ]
