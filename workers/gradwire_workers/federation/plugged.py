"""A plug-in aggregator as the value of `federation.aggregator`, whose own model knows only gradwire's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pydantic import WrapSerializer, WrapValidator

from gradwire_workers.federation.aggregators import METHODS, AggregationMethod
from gradwire_workers.runtime.plugins import STAMP, Plugins
from gradwire_workers.runtime.schema import unboxed

_WHERE = "federation.aggregator"

AGGREGATOR_PLUGINS = Plugins(
    "gradwire.aggregators", AggregationMethod, {"mean", *METHODS}, lambda _, kind: kind
)


@dataclass(frozen=True)
class Plugged:
    name: str
    _method: AggregationMethod

    def method(self) -> AggregationMethod:
        return self._method

    def settings(self) -> dict[str, Any]:
        return {"name": self.name, **self._method.model_dump(mode="json")}


def _read(given: Any, built_in: Callable[[Any], Any]) -> Any:
    named = {"name": given} if isinstance(given, str) else given
    if not isinstance(named, dict) or "name" not in named:
        return built_in(given)
    kind = AGGREGATOR_PLUGINS.find(named["name"], named.get(STAMP), _WHERE)
    if kind is None:
        return built_in(given)
    own = {field: value for field, value in named.items() if field != "name"}
    return Plugged(unboxed(named["name"]).lower(), kind.parse(own, _WHERE))


def _write(value: Any, built_in: Callable[[Any], Any]):  # type: ignore[no-untyped-def]
    """It has no return type, since pydantic would then put that type in the schema."""
    return value.settings() if isinstance(value, Plugged) else built_in(value)


READ = WrapValidator(_read)
WRITE = WrapSerializer(_write)
