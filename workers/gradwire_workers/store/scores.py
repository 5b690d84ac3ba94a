"""What sites reported of each version, in Redis. Past a bound, the oldest versions' rows go."""

import time
from collections.abc import Iterable
from itertools import groupby
from typing import Any

import msgspec

from gradwire.errors import Damaged
from gradwire_workers.federation.scores import Scores, combined
from gradwire_workers.redis import keys
from gradwire_workers.redis.link import Link
from gradwire_workers.redis.script import Script
from gradwire_workers.runtime.schema import quoted
from gradwire_workers.store.records import encode

KINDS = ("evaluation", "training")
MOST_BYTES = 8 << 20  # of each kind

# A row is its version, its client if it is an evaluation, a line break, and its JSON. Rows sort as text.
LUA = f"""
local function count_scores(kind, bytes) redis.call('HINCRBY', HEAD, kind .. '_bytes', bytes) end
local function has_too_many_scores(kind)
  return tonumber(redis.call('HGET', HEAD, kind .. '_bytes') or 0) > {MOST_BYTES}
end
local function add_score(kind, row)
  if redis.call('ZADD', SCORES .. kind, 0, row) == 1 then count_scores(kind, #row) end
end
local function drop_scores(kind, start)
  local rows = redis.call('ZRANGEBYLEX', SCORES .. kind, '[' .. start, '(' .. start .. '\\255')
  for _, row in ipairs(rows) do
    redis.call('ZREM', SCORES .. kind, row)
    count_scores(kind, -#row)
  end
  return #rows
end
"""
# ARGV: the session's head, the kind, the start of a version's rows, that version, and its history record.
# It returns whether another version's rows must go too.
_DROP = Script(
    LUA
    + """
if redis.call('HGET', HEAD, 'head') ~= ARGV[1] then return 0 end
local count = drop_scores(ARGV[2], ARGV[3])
if count > 0 and ARGV[2] == 'evaluation' and redis.call('ZCOUNT', HISTORY, ARGV[4], ARGV[4]) > 0 then
  redis.call('ZADD', HISTORY, ARGV[4], ARGV[5])
end
return count > 0 and has_too_many_scores(ARGV[2]) and 1 or 0""",
    when_full=True,
)


def _start_of(version: int) -> str:
    return f"{version:014x}"


def row_of(scores: Scores) -> tuple[str, str, str]:
    """Its kind, the start of any row that it replaces, and the row."""
    client = msgspec.json.encode(scores.sites[0].client).decode() if scores.kind == "evaluation" else ""
    start = f"{_start_of(scores.version)}{client}\n"
    return scores.kind, start, start + msgspec.json.encode(scores).decode()


def _decoded(name: str, rows: Iterable[bytes]) -> list[Scores]:
    try:
        return msgspec.json.decode(
            b"[%b]" % b",".join(r.partition(b"\n")[2] for r in rows), type=list[Scores]
        )
    except msgspec.DecodeError:
        raise Damaged(f"the evaluations of session {quoted(name)} are damaged in Redis") from None


async def read(link: Link, name: str, kind: str, after: int, last: int | None = None) -> list[Scores]:
    prefix = keys.session(name)
    end = "+" if last is None else f"({_start_of(last + 1)}"
    (rows,) = await link.send_durably(
        prefix, (b"ZRANGEBYLEX", prefix + keys.SCORES + kind, f"[{_start_of(after + 1)}", end)
    )
    return _decoded(name, rows)


async def means(link: Link, name: str, after: int, last: int | None) -> dict[int, dict[str, Any]]:
    """The fields that each version's evaluations give its record in the history."""
    found = {}
    for version, rows in groupby(await read(link, name, "evaluation", after, last), lambda row: row.version):
        sites = [site for row in rows for site in row.sites]
        found[version] = {"evaluation": combined(sites), "evaluation_count": len(sites)}
    return found


async def trim(link: Link, name: str, head: str, kind: str) -> None:
    """Drops the oldest versions' rows while the session is at `head`. Their mean stays in the history."""
    prefix = keys.session(name)
    has_too_many = True
    while has_too_many:
        (oldest,) = await link.send(prefix, (b"ZRANGE", prefix + keys.SCORES + kind, 0, 0))
        if not oldest:
            return
        version = _decoded(name, oldest)[0].version
        mean = (await means(link, name, version - 1, version)).get(version, {})
        record = encode({"version": version, "time": time.time(), **mean})
        drop = _DROP(prefix, head, kind, _start_of(version), version, record)
        (has_too_many,) = await link.send_durably(prefix, drop)
