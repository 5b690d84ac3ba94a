"""The audit trail in Redis. It is four trails, each with its own bound, so that none can push out another."""

from typing import Any

import msgspec

from gradwire.errors import Damaged
from gradwire_workers.redis import keys
from gradwire_workers.redis.link import Link
from gradwire_workers.redis.replies import pairs
from gradwire_workers.redis.script import Script
from gradwire_workers.runtime.schema import quoted

MOST = {"actions": 10_000, "tokens": 10_000, "routine": 2_000, "refusals": 2_000}
_TRAIL_OF_TYPE = {
    "token_created": "tokens",
    "token_revoked": "tokens",
    "exported": "routine",
    "cohort_drawn": "routine",
    "stepped": "routine",
}

# An event is known by its text, so adding it twice is harmless. The first action, the creation, stays.
LUA = f"""
local trails = {{{", ".join(f"'{trail}'" for trail in MOST)}}}
local most_events = {{{", ".join(f"{trail} = {most}" for trail, most in MOST.items())}}}
local function trim_events(trail)
  redis.call('ZREMRANGEBYRANK', EVENTS .. trail, trail == 'actions' and 1 or 0, -most_events[trail] - 1)
end
local function add_event(trail, event)
  local now = redis.call('TIME')
  local at = now[1] * 1000000 + now[2]
  for _, each in ipairs(trails) do
    at = math.max(at, (redis.call('ZRANGE', EVENTS .. each, -1, -1, 'WITHSCORES')[2] or 0) + 1)
  end
  redis.call('ZADD', EVENTS .. trail, 'NX', string.format('%.0f', at), event)
  trim_events(trail)
end
"""
# ARGV: the trail, the event, and the session's id if it is known. A full Redis must not stop an export.
_ADD = Script(
    LUA
    + """
local id = redis.call('HGET', HEAD, 'id')
if id and (ARGV[3] == '' or ARGV[3] == id) then add_event(ARGV[1], ARGV[2]) end
return 1""",
    when_full=True,
)


def stored(event: dict[str, Any], cause: str) -> tuple[str, str]:
    """The event's trail and text. `cause` tells it from others like it, and is the same for a retry."""
    trail = _TRAIL_OF_TYPE.get(event["type"], "actions" if event["by"] == "owner" else "refusals")
    return trail, msgspec.json.encode({**event, "cause": cause}).decode()


async def add(link: Link, name: str, event: dict[str, Any], cause: str, session_id: str | None) -> None:
    """For an event that no commit makes."""
    prefix = keys.session(name)
    await link.send_durably(prefix, _ADD(prefix, *stored(event, cause), session_id or ""))


async def page(
    link: Link, name: str, after: int, limit: int
) -> tuple[list[dict[str, Any]], int | None] | None:
    """Up to `limit` events whose ids are above `after`, and the cursor for the next page."""
    prefix = keys.session(name)
    tail = (f"({after}", b"+inf", b"WITHSCORES", b"LIMIT", 0, limit + 1)
    exists, *trails = await link.send_durably(
        prefix,
        (b"EXISTS", prefix + keys.HEAD),
        *((b"ZRANGEBYSCORE", prefix + keys.EVENTS + trail, *tail) for trail in MOST),
    )
    if not exists:
        return None
    rows = sorted((int(float(at)), text) for flat in trails for text, at in pairs(flat))
    events = []
    for at, text in rows[:limit]:
        try:
            event = msgspec.json.decode(text, type=dict[str, Any])
        except msgspec.DecodeError:
            raise Damaged(f"the events of session {quoted(name)} are damaged in Redis") from None
        event.pop("cause", None)
        events.append({"id": at, "time": at / 1e6, **event})
    return events, events[-1]["id"] if len(rows) > limit else None
