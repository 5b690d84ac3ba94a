"""Goes round and round the list of sessions, to find the work that no request asks for."""

import asyncio
import time

from gradwire.errors import Damaged
from gradwire_workers.commands.messages import Command
from gradwire_workers.redis import keys
from gradwire_workers.redis.link import Link
from gradwire_workers.store import index

_AT_ONCE = 500
_FIELDS = ("id", "head", "position", "trimmed", "compact_at", "tidied", "labels_expire", "expires")


class Patrol:
    """It also removes the list's entries that a crash left with no session."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._start = b"-"

    async def next_due(self) -> list[Command]:
        """Looks at the next few sessions, and returns the commands that they need."""
        call = (b"ZRANGEBYLEX", keys.SESSIONS, self._start, b"+", b"LIMIT", 0, _AT_ONCE)
        (members,) = await self._link.send(keys.FLEET, call)
        self._start = b"(" + members[-1] if len(members) == _AT_ONCE else b"-"
        needed = await asyncio.gather(*(self._look_at(*member.decode().split("\0")) for member in members))
        return [command for commands in needed for command in commands]

    async def _look_at(self, name: str, session_id: str) -> list[Command]:
        prefix = keys.session(name)
        try:
            (values,) = await self._link.send(prefix, (b"HMGET", prefix + keys.HEAD, *_FIELDS))
            head = {
                field: value.decode()
                for field, value in zip(_FIELDS, values, strict=True)
                if value is not None
            }
            if head.get("id") != session_id:
                await index.describe(self._link, name, session_id)
                return []
            return _needed(name, head, time.time())
        except Damaged, KeyError, ValueError:
            return []


def _needed(name: str, head: dict[str, str], now: float) -> list[Command]:
    def has_come(field: str) -> bool:
        return 0 < float(head.get(field, 0)) <= now

    if has_come("expires"):
        return [Command("delete", name, session_id=head["id"], fields={"expires": head["expires"]})]
    commands = []
    if has_come("labels_expire"):
        commands.append(Command("wake", name, fields={"at": now}))
    has_log = int(head["position"]) > max(1, int(head["trimmed"]))
    if has_come("compact_at") or (has_log and "compact_at" not in head):  # Format 1 did not record it.
        commands.append(Command("compact", name))
    if head.get("tidied", head["head"]) != head["head"]:
        commands.append(Command("tidy", name))
    return commands
