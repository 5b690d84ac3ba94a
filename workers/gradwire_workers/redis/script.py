"""Lua scripts, each of which works on the keys under one prefix."""

import hashlib
from typing import Any, ClassVar

from gradwire_workers.redis import keys

type Call = tuple[Any, ...]

_NAMES = {name: value for name, value in vars(keys).items() if name.isupper() and "{" not in value}


class Script:
    """In the source, `P` is the prefix and `HEAD`, `LOG` and so on are the keys of `keys.py` under it.

    `when_full` lets it write to a Redis at `maxmemory`, which is how a deletion still reaches a worker.
    Every script must be safe to run twice, since a call whose reply is lost is sent again.
    """

    all: ClassVar[list[Script]] = []

    def __init__(self, body: str, *, when_full: bool = False) -> None:
        lines = ["#!lua flags=allow-oom"] if when_full else []
        lines.append(f"local P = string.sub(KEYS[1], 1, -{len(keys.NEVER) + 1})")
        lines += [f"local {name} = P .. '{value}'" for name, value in _NAMES.items() if name in body]
        self.source = "\n".join([*lines, body])
        self._sha = hashlib.sha1(self.source.encode(), usedforsecurity=False).hexdigest().encode()
        Script.all.append(self)

    def __call__(self, prefix: str, *arguments: Any) -> Call:
        return (b"EVALSHA", self._sha, b"1", prefix + keys.NEVER, *arguments)
