"""Checks the installed plug-ins: `python -m gradwire_workers.plugins [NAME ...]`."""

import argparse
import sys
from typing import Any

from gradwire_workers.plugins.check import CheckFailed, check_rule
from gradwire_workers.plugins.installed import GROUPS
from gradwire_workers.rules.registry import RULE_PLUGINS
from gradwire_workers.runtime.plugins import Plugins


def _fault(group: Plugins[Any], name: str) -> str | None:
    """An aggregator need only load: the log holds its results, so replay never runs it."""
    if name in group.broken or group is not RULE_PLUGINS:
        return group.broken.get(name)
    try:
        check_rule(group.working[name])
    except CheckFailed as error:
        return str(error)
    return None


def main() -> int:
    parser = argparse.ArgumentParser("python -m gradwire_workers.plugins", description="Checks plug-ins.")
    parser.add_argument("names", nargs="*", metavar="NAME", help="by default, all that are installed")
    names = parser.parse_args().names
    installed = [(group, name) for group in GROUPS for name in (*group.working, *group.broken)]
    if missing := set(names) - {name for _, name in installed}:
        sys.exit(f"no installed package has an entry point {min(missing)!r}")
    if not installed:
        sys.exit("no plug-in is installed")
    failed = False
    for group, name in installed:
        if name in names or not names:
            fault = _fault(group, name)
            failed |= fault is not None
            print(f"{name}: FAILED: {fault}" if fault else f"{name}: ok ({group.stamp(name)})")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
