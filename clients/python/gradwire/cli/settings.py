"""Settings as people write them: in a file, or as SETTING=VALUE arguments. The server validates them."""

import json
import re
import tomllib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import typer

from gradwire.errors import Invalid

_NAMED = ("optimizer", "schedule", "federation.aggregator")
_MERGED = ("optimizer", "federation")  # the server replaces any other setting whole
# The SDK would take these for its own keywords.
_NOT_SETTINGS = ("name", "key", "if_exists", "progress", "version")
_DECIMAL = re.compile(r"[+-]?(\d+\.\d*|\.\d+|\d+)(e[+-]?\d+)?", re.IGNORECASE | re.ASCII)
_WORDS = {"true": True, "false": False, "null": None, "none": None}


def read_files(paths: Sequence[Path]) -> dict[str, Any]:
    """The settings of all the files, each of which must set its own."""
    settings: dict[str, Any] = {}
    for path in paths:
        own = _read_file(path)
        for name in own.keys() & settings.keys():
            if own[name] != settings[name]:
                raise Invalid(f"{path} sets {name}, and so does an earlier file; keep it in one of them")
        settings |= own
    return settings


def _read_file(path: Path) -> dict[str, Any]:
    data = path.read_bytes()
    try:
        # Windows editors and shells add a byte-order mark, or write UTF-16.
        text = data.decode(json.detect_encoding(data))
        readers: dict[str, Callable[[str], Any]] = {
            ".toml": tomllib.loads,
            ".yaml": _read_yaml,
            ".yml": _read_yaml,
        }
        settings = readers.get(path.suffix.lower(), json.loads)(text)
    except (ValueError, RecursionError) as error:
        raise Invalid(f"{path}: {error}; settings are JSON, unless the file ends in .toml or .yaml") from None
    if not isinstance(settings, dict):
        raise Invalid(f'{path}: settings are an object, such as {{"optimizer": {{"name": "adam"}}}}')
    return settings


def _read_yaml(text: str) -> Any:
    import yaml  # Only a command that reads YAML waits for it to load.

    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise ValueError(" ".join(str(error).split())) from None


class _Part(dict[str, Any]):
    """Some fields of a setting, as `clip.norm=1` gives. The others are to stay as they are."""


def assigned(
    assignments: Sequence[str] | None, start: Mapping[str, Any], current: Mapping[str, Any]
) -> dict[str, Any]:
    """`start` with the assignments made. `current` is a running session's settings, if there is one."""
    settings: dict[str, Any] = {
        key: {"name": value} if key in _NAMED and isinstance(value, str) else value
        for key, value in start.items()
    }
    for path, value in map(_parse, assignments or ()):
        if path[0] not in current and path[0] in current.get("optimizer", ()):
            path.insert(0, "optimizer")
        holder = settings
        for key in path[:-1]:
            if not isinstance(holder.get(key), dict):
                holder[key] = _Part()
            holder = holder[key]
        if path == ["optimizer", "lr"]:
            holder.pop("learning_rate", None)  # A file's, which this overrules.
        holder[path[-1]] = value
    if misplaced := settings.keys() & _NOT_SETTINGS:
        raise Invalid(f"{min(misplaced)!r} is not a setting")
    return {key: _completed(value, current.get(key), key in _MERGED) for key, value in settings.items()}


def _completed(given: Any, was: Any, server_merges: bool = False) -> Any:
    if not (isinstance(given, _Part) and isinstance(was, dict)):
        return given
    if "name" in given and str(given["name"]).lower() != was.get("name"):
        return given  # another rule, schedule or aggregator has other fields
    own = {key: _completed(value, was.get(key)) for key, value in given.items()}
    return own if server_merges else was | own


def _parse(assignment: str) -> tuple[list[str], Any]:
    name, equals, text = (part.strip() for part in assignment.partition("="))
    path = name.split(".")
    if not (equals and text and all(path)):
        raise typer.BadParameter(f"{assignment!r} is not SETTING=VALUE, such as lr=0.01.")
    value = _value(name, text)
    if name in ("lr", "learning_rate", "optimizer.learning_rate"):
        return ["optimizer", "lr"], value
    return [*path, "name"] if name in _NAMED and isinstance(value, str) else path, value


def _value(name: str, text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    try:
        return json.loads(text)
    except ValueError as error:
        if text[0] in '[{"':
            raise typer.BadParameter(f"{name}: {text!r} is not JSON ({error}).") from None
    return float(text) if _DECIMAL.fullmatch(text) else text
