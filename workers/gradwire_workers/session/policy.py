"""Settings resolved into one rule a tensor. No preset, group or pattern is seen past this module."""

import fnmatch
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from gradwire.errors import Invalid
from gradwire_workers.rules import Rule, resolve, resolve_schedule
from gradwire_workers.runtime.schema import quoted, suggestion, unboxed
from gradwire_workers.session.settings import DEFAULT_BUFFERS, Changes, Group, Settings, StoredSettings


class Matcher:
    """Tensor names and shell patterns. A name matches itself even if it holds `*` or `[`."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self.exact = dict.fromkeys(patterns)
        self.wild = {p: re.compile(fnmatch.translate(p)) for p in self.exact if re.search(r"[*?\[]", p)}

    def __call__(self, name: str) -> bool:
        return name in self.exact or any(wild.match(name) for wild in self.wild.values())

    def require_use(self, names: Collection[str], where: str) -> None:
        for pattern in self.exact:
            wild = self.wild.get(pattern)
            is_used = pattern in names or (wild is not None and any(map(wild.match, names)))
            if not is_used:
                raise Invalid(f"{where}: {quoted(pattern)} matches no tensor; {suggestion(pattern, names)}")


matcher_of = lru_cache(256)(Matcher)


class FirstMatch:
    """The first of many matchers that takes a name. Only patterns with wildcards are tried one by one."""

    def __init__(self, matchers: Sequence[Matcher]) -> None:
        self._by_name: dict[str, int] = {}
        self._wild: list[tuple[int, re.Pattern[str]]] = []
        for index, matcher in enumerate(matchers):
            for name in matcher.exact:
                self._by_name.setdefault(name, index)
            self._wild += [(index, wild) for wild in matcher.wild.values()]

    def __call__(self, name: str) -> int | None:
        named = self._by_name.get(name)
        for index, wild in self._wild:
            if named is not None and index >= named:
                break
            if wild.match(name):
                return index
        return named


def _derive(base: Rule, given: Mapping[str, Any], where: str) -> tuple[Rule, bool]:
    """The rule that `given` asks for, and whether it inherits from `base`.

    It inherits unless `given` names another rule or another preset.
    """
    same = {"name": base.name, "preset": base.settings().get("preset")}
    if all(str(unboxed(given[key])).lower() == same[key] for key in same if key in given):
        overrides = {key: value for key, value in given.items() if key not in same}
        return (base.changed(overrides, where) if overrides else base), True
    return resolve({"name": base.name, **given}, where), False


def _override(base: Rule, given: Mapping[str, Any], where: str) -> Rule:
    rule, inherits = _derive(base, given, where)
    if not inherits:
        raise Invalid(
            f"{where}: the rule and preset of running state cannot change; fork the session instead"
        )
    return rule


class Policy:
    """`rules[0]` is the session's own optimizer, and `rules[i + 1]` that of group i."""

    def __init__(self, settings: Settings) -> None:
        if "name" not in settings.optimizer and not settings.federation:
            raise Invalid('optimizer.name is required, as in {"optimizer": {"name": "adam"}}')
        base = resolve({"name": "fedavg", **settings.optimizer})
        self.rules = [base]
        self._inherits = [True]
        self._groups = []
        for index, group in enumerate(settings.groups or ()):
            rule, inherits = _derive(base, group.optimizer, f"groups.{index}.optimizer")
            # A group keeps only its differences, so that it follows later changes to the rest.
            given = rule.respelled(group.optimizer)
            own = {k: v for k, v in rule.settings().items() if k in given or not inherits}
            self._groups.append(group.model_copy(update={"optimizer": own}))
            self.rules.append(rule)
            self._inherits.append(inherits)
        self.schedule = None if settings.schedule is None else resolve_schedule(settings.schedule)
        self.settings = self._filled(settings)
        self.text = self.settings.model_dump_json()
        self.delay_tolerant = any(rule.delay_tolerant for rule in self.rules)
        self.is_buffer = matcher_of(
            (*settings.buffers, *(DEFAULT_BUFFERS if settings.default_buffers else ()))
        )
        self.is_frozen = Matcher(settings.frozen or ())
        self._matchers = [Matcher(group.match) for group in self._groups]
        self._first_match = FirstMatch(self._matchers)

    def _filled(self, given: Settings) -> StoredSettings:
        filled = dict(given)
        filled["optimizer"] = self.rules[0].settings()
        filled["groups"] = self._groups
        filled["frozen"] = given.frozen or None
        filled["schedule"] = self.schedule.settings() if self.schedule else None
        if given.federation:
            filled["federation"] = given.federation.resolved()
            left_out = [name for name, value in given.federation if value is None]
            filled["defaulted"] = sorted({*filled.get("defaulted", ()), *left_out})
        return StoredSettings.model_construct(**filled)

    def shown(self) -> dict[str, Any]:
        """The settings in force, with what each group inherits filled in."""
        settings = self.settings.model_dump(mode="json", exclude={"defaulted"})
        for group, rule in zip(settings["groups"], self.rules[1:], strict=True):
            group["optimizer"] = rule.settings()
        return settings

    def group_of(self, name: str) -> int:
        index = self._first_match(name)
        return 0 if index is None else index + 1

    def require_matches(self, names: Collection[str]) -> None:
        self.is_frozen.require_use(names, "frozen")
        for index, matcher in enumerate(self._matchers):
            matcher.require_use(names, f"groups.{index}.match")

    def changed(self, changes: Changes, *, new_rule: bool = False) -> Policy:
        """This policy under `changes`. `optimizer` and `federation` are merged, and the others replaced."""
        given = {
            name: getattr(changes, name) for name in changes.model_fields_set & set(Changes.model_fields)
        }
        if "federation" in given:
            chosen = changes.federation.model_fields_set if changes.federation else set()
            given["defaulted"] = [name for name in self.settings.defaulted if name not in chosen]
        if self.settings.federation and changes.federation:
            given["federation"] = self.settings.federation.merged(changes.federation, self.settings.defaulted)
        base = self.rules[0]
        overrides = changes.optimizer
        if new_rule:
            rule, _ = _derive(base, overrides, "optimizer")
        else:
            rule = _override(base, overrides, "optimizer")
        return Policy(self.settings.model_copy(update={**given, "optimizer": rule.settings()}))

    def for_step(
        self, group: int, k: int, optimizer: Mapping[str, Any], extra: Group | None
    ) -> tuple[Rule, bool]:
        """A group's rule for update k under a step's overrides, and whether those give the rate."""
        rule = self.schedule.adjust(self.rules[group], k) if self.schedule else self.rules[group]
        overrides: dict[str, Any] = {}
        if optimizer and self._inherits[group]:
            own = self._groups[group - 1].optimizer if group else {}
            overrides = {key: value for key, value in rule.respelled(optimizer).items() if key not in own}
        if "lr" in optimizer:
            overrides["lr"] = optimizer["lr"]
        if extra:
            overrides |= rule.respelled(extra.optimizer, "groups.optimizer")
        if overrides:
            rule = _override(rule, overrides, "groups.optimizer" if extra else "optimizer")
        return rule, "lr" in overrides


def step_matcher(groups: Sequence[Group], names: Collection[str]) -> FirstMatch:
    matchers = [matcher_of(tuple(group.match)) for group in groups]
    for index, matcher in enumerate(matchers):
        matcher.require_use(names, f"groups.{index}.match")
    return FirstMatch(matchers)


@lru_cache(4096)
def policy_of(text: str) -> Policy:
    return Policy(StoredSettings.model_validate_json(text))
