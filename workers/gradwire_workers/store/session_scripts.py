"""The scripts that change a session. Redis does not roll back, so each checks everything, then writes."""

from gradwire_workers.redis.script import Script
from gradwire_workers.session.state import FORMAT
from gradwire_workers.store.records import HEAD_LENGTH

HISTORY_RECENT = 10_000  # versions kept in full
HISTORY_STRIDE = 100  # of older ones, every hundredth
HISTORY_MOST = 30_000  # records

_BLOBS = """
local function drop_blobs(position)
  for _, blob in ipairs(redis.call('ZRANGEBYSCORE', BLOBS, '-inf', position)) do
    local id, count = string.match(blob, '(%x+):(%d+)')
    for i = 0, count - 1 do redis.call('DEL', CHUNK .. id .. ':' .. i) end
  end
  redis.call('ZREMRANGEBYSCORE', BLOBS, '-inf', position)
end
local function drop_session()
  drop_blobs('+inf')
  redis.call('UNLINK', HEAD, LOG, RECEIPTS, HISTORY, TOKENS)
end
local function all_staged(w)
  for i = 0, w.chunks - 1 do
    if redis.call('TTL', CHUNK .. w.blob .. ':' .. i) < 0 then return false end
  end
  return true
end
local function adopt(w)
  for i = 0, w.chunks - 1 do redis.call('PERSIST', CHUNK .. w.blob .. ':' .. i) end
  if w.chunks > 0 then redis.call('ZADD', BLOBS, w.position, w.blob .. ':' .. w.chunks) end
end
local function withdrawn(w)
  return w.ticket and redis.call('GET', TICKET .. w.ticket) ~= w.attempt
end
local w = cmsgpack.unpack(ARGV[1])
"""

# ARGV: the write, its record, its receipt, its history record, then any inherited keys and receipts.
COMMIT = Script(
    _BLOBS
    + f"""
local head = redis.call('HGET', HEAD, 'head') or ''
if head == w.head then return 'ok' end
if head ~= w.base then return 'moved' end
if withdrawn(w) then return 'withdrawn' end
if not all_staged(w) then return 'unstaged' end
if w.position == 1 then drop_session() end
-- These fail on a key of the wrong type, which must happen before the first write.
redis.call('HLEN', RECEIPTS)
redis.call('ZCARD', HISTORY)
redis.call('ZCARD', BLOBS)
redis.call('RPUSH', LOG, ARGV[2])
adopt(w)
redis.call('HSET', HEAD, 'head', w.head, 'position', w.position, unpack(w.fields))
if ARGV[5] then redis.call('HSET', RECEIPTS, unpack(ARGV, 5)) end
if w.key then redis.call('HSET', RECEIPTS, w.key, ARGV[3]) end
if w.forget then redis.call('HDEL', RECEIPTS, unpack(w.forget)) end
if w.history then
  redis.call('ZADD', HISTORY, w.history, ARGV[4])
  local old = w.history - {HISTORY_RECENT}
  if old > 0 and old % {HISTORY_STRIDE} ~= 0 then redis.call('ZREMRANGEBYSCORE', HISTORY, old, old) end
  redis.call('ZREMRANGEBYRANK', HISTORY, 0, -{HISTORY_MOST + 1})
end
if w.ticket then redis.call('DEL', TICKET .. w.ticket) end
return 'ok'
"""
)

# ARGV: the snapshot's place, its record. It frees more than it takes, so a full Redis allows it.
INSTALL = Script(
    _BLOBS
    + f"""
local trimmed = tonumber(redis.call('HGET', HEAD, 'trimmed'))
if trimmed == w.position and redis.call('HGET', HEAD, 'snapshot') == ARGV[2] then return 'ok' end
if not trimmed or w.position <= trimmed then return 'moved' end
local record = redis.call('LINDEX', LOG, w.position - trimmed - 1)
if not record or string.sub(record, 1, {HEAD_LENGTH}) ~= w.head then return 'moved' end
if not all_staged(w) then return 'unstaged' end
drop_blobs(w.position)
adopt(w)
redis.call('LTRIM', LOG, w.position - trimmed, -1)
redis.call('HSET', HEAD, 'snapshot', ARGV[2], 'trimmed', w.position, 'format', {FORMAT})
return 'ok'
""",
    when_full=True,
)

DELETE = Script(
    _BLOBS
    + """
if redis.call('HGET', HEAD, 'id') ~= w.id then return 'ok' end
if withdrawn(w) then return 'withdrawn' end
drop_session()
if w.key then redis.call('SET', DELETED .. w.key, w.id, 'EX', w.remember_s) end
if w.ticket then redis.call('DEL', TICKET .. w.ticket) end
return 'ok'
""",
    when_full=True,
)
