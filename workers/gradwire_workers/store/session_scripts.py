"""The scripts that change a session. Redis does not roll back, so each checks everything, then writes.

Each takes its header as ARGV[1]. It returns a verdict, and then the ids of the outside blobs that it freed.
"""

from gradwire_workers.redis.script import Script
from gradwire_workers.session.state import FORMAT
from gradwire_workers.store.blobs import ledger
from gradwire_workers.store.records import HEAD_LENGTH

HISTORY_RECENT = 10_000  # versions kept in full
HISTORY_STRIDE = 100  # of older ones, every hundredth
HISTORY_MOST = 30_000  # records

_SHARED = (
    ledger.LUA
    + """
local w = cmsgpack.unpack(ARGV[1])
local ok = {'ok'}
local function drop_blob(member)
  local id, chunks = string.match(member, '(%x+):(%d+)')
  for i = 0, chunks - 1 do redis.call('DEL', CHUNK .. id .. ':' .. i) end
  if chunks == '0' then
    strike_from_ledger(id)
    ok[#ok + 1] = id
  end
end
local function drop_blobs(position)
  for _, member in ipairs(redis.call('ZRANGEBYSCORE', BLOBS, '-inf', position)) do drop_blob(member) end
  redis.call('ZREMRANGEBYSCORE', BLOBS, '-inf', position)
end
local function drop_session()
  drop_blobs('+inf')
  if redis.call('EXISTS', HEAD, LOG, RECEIPTS, HISTORY, TOKENS) > 0 then
    redis.call('UNLINK', HEAD, LOG, RECEIPTS, HISTORY, TOKENS)
  end
  if not w.restores then redis.call('DEL', REVOKED) end
end
local function is_staged()
  if not w.blob then return true end
  if w.chunks == 0 then return not may_be_swept(w.blob) end
  for i = 0, w.chunks - 1 do
    if redis.call('TTL', CHUNK .. w.blob .. ':' .. i) < 0 then return false end
  end
  return true
end
local function adopt()
  if not w.blob then return end
  for i = 0, w.chunks - 1 do redis.call('PERSIST', CHUNK .. w.blob .. ':' .. i) end
  if w.chunks == 0 then enter_in_ledger(w.blob) end
  redis.call('ZADD', BLOBS, w.position, w.blob .. ':' .. w.chunks)
end
local function is_withdrawn()
  return w.ticket and redis.call('GET', TICKET .. w.ticket) ~= w.attempt
end
"""
)

# ARGV after the header: the record, the receipt and the history record. For a new session, the rows that
# it starts with follow: see `Rows.flat`.
COMMIT = Script(
    _SHARED
    + f"""
local head = redis.call('HGET', HEAD, 'head') or ''
if head == w.head then return ok end
if head ~= w.base then return {{'moved'}} end
if is_withdrawn() then return {{'withdrawn'}} end
if not is_staged() then return {{'unstaged'}} end
if w.position == 1 then drop_session() end
-- These fail on a key of the wrong type, which must happen before the first write.
redis.call('HLEN', RECEIPTS)
redis.call('ZCARD', HISTORY)
if w.blob then redis.call('ZCARD', BLOBS) end
redis.call('RPUSH', LOG, ARGV[2])
adopt()
redis.call('HSET', HEAD, 'head', w.head, 'position', w.position, unpack(w.fields))
if ARGV[5] then
  local at = 5
  local function each_row(write)
    for row = 1, ARGV[at] do write(ARGV[at + 2 * row - 1], ARGV[at + 2 * row]) end
    at = at + 2 * ARGV[at] + 1
  end
  each_row(function(key, receipt) redis.call('HSET', RECEIPTS, key, receipt) end)
  each_row(function(version, record) redis.call('ZADD', HISTORY, version, record) end)
  each_row(function(time, digest) redis.call('ZADD', REVOKED, time, digest) end)
  each_row(function(digest, grant)
    if not redis.call('ZSCORE', REVOKED, digest) then redis.call('HSET', TOKENS, digest, grant) end
  end)
end
if w.key then redis.call('HSET', RECEIPTS, w.key, ARGV[3]) end
if w.forget then redis.call('HDEL', RECEIPTS, unpack(w.forget)) end
if w.history then
  redis.call('ZADD', HISTORY, w.history, ARGV[4])
  local old = w.history - {HISTORY_RECENT}
  if old > 0 and old % {HISTORY_STRIDE} ~= 0 then redis.call('ZREMRANGEBYSCORE', HISTORY, old, old) end
  redis.call('ZREMRANGEBYRANK', HISTORY, 0, -{HISTORY_MOST + 1})
end
if w.ticket then redis.call('DEL', TICKET .. w.ticket) end
return ok
"""
)

# ARGV after the header: the snapshot's record. It frees more than it takes, so a full Redis allows it.
INSTALL = Script(
    _SHARED
    + f"""
local trimmed = tonumber(redis.call('HGET', HEAD, 'trimmed'))
if trimmed == w.position and redis.call('HGET', HEAD, 'snapshot') == ARGV[2] then return ok end
if not trimmed or w.position <= trimmed then return {{'moved'}} end
local record = redis.call('LINDEX', LOG, w.position - trimmed - 1)
if not record or string.sub(record, 1, {HEAD_LENGTH}) ~= w.head then return {{'moved'}} end
if not is_staged() then return {{'unstaged'}} end
drop_blobs(w.position)
adopt()
redis.call('LTRIM', LOG, w.position - trimmed, -1)
redis.call('HSET', HEAD, 'snapshot', ARGV[2], 'trimmed', w.position, 'format', {FORMAT})
if redis.call('HGET', HEAD, 'head') == w.head then redis.call('HSET', HEAD, 'compact_at', 0) end
return ok
""",
    when_full=True,
)

DELETE = Script(
    _SHARED
    + """
if redis.call('HGET', HEAD, 'id') ~= w.id then return ok end
if is_withdrawn() then return {'withdrawn'} end
drop_session()
if w.key then redis.call('SET', DELETED .. w.key, w.id, 'EX', w.remember_s) end
if w.ticket then redis.call('DEL', TICKET .. w.ticket) end
return ok
""",
    when_full=True,
)
