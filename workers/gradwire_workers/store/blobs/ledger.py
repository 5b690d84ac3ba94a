"""Redis's record of which blobs outside it are in use, and the marks that keep a swept one from coming back.

A blob's id is its time in 9 hexadecimal digits, its ledger's tag in 6, and then 16 random ones.
"""

import asyncio
import re
import secrets
import time
from collections.abc import Iterable

from gradwire_workers.redis import keys
from gradwire_workers.redis.link import Link
from gradwire_workers.redis.script import Script

# A commit refuses a blob that is older than this. So a mark, which lasts twice as long, outlives any attempt.
_OLDEST_S = 86400
_IDS_A_CALL = 1000

is_id = re.compile("[0-9a-f]{31}").fullmatch

# For the session's scripts, whose slot is that of the ledger.
LUA = f"""
local function ledger(id) return '{keys.ledger("' .. string.sub(id, 10, 15) .. '")}' end
local function enter_in_ledger(id) redis.call('SADD', ledger(id) .. '{keys.ADOPTED}', id) end
local function strike_from_ledger(id) redis.call('SREM', ledger(id) .. '{keys.ADOPTED}', id) end
local function may_be_swept(id)
  if redis.call('EXISTS', ledger(id) .. '{keys.DEAD}' .. id) == 1 then return true end
  return redis.call('TIME')[1] - tonumber(string.sub(id, 1, 9), 16) > {_OLDEST_S}
end
"""

_CONDEMN = Script(
    f"""
    local dead = {{}}
    for _, id in ipairs(ARGV) do
      if redis.call('SISMEMBER', ADOPTED, id) == 0 then
        redis.call('SET', DEAD .. id, 1, 'EX', {2 * _OLDEST_S})
        dead[#dead + 1] = id
      end
    end
    return dead""",
    when_full=True,
)


def new_id(session: str) -> str:
    return f"{int(time.time()):09x}{keys.ledger_tag(session)}{secrets.token_hex(8)}"


async def condemn(link: Link, blob_ids: Iterable[str]) -> list[str]:
    """Those of the blobs that are not in use. Once this returns, no commit can adopt them."""
    by_ledger: dict[str, list[str]] = {}
    for blob_id in blob_ids:
        by_ledger.setdefault(keys.ledger(blob_id[9:15]), []).append(blob_id)
    calls = [
        link.send_durably(prefix, _CONDEMN(prefix, *ids[start : start + _IDS_A_CALL]))
        for prefix, ids in by_ledger.items()
        for start in range(0, len(ids), _IDS_A_CALL)
    ]
    return [blob_id.decode() for (dead,) in await asyncio.gather(*calls) for blob_id in dead]
