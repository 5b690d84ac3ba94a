"""The scripts that change a session. Redis does not roll back, so each checks everything, then writes.

Each takes its header as ARGV[1]. It returns a verdict, and then the ids of the outside blobs that it freed.
"""

from gradwire_workers.redis.script import Script
from gradwire_workers.session.state import FORMAT
from gradwire_workers.store import events, scores
from gradwire_workers.store.blobs import ledger
from gradwire_workers.store.records import HEAD_LENGTH

HISTORY_RECENT = 10_000  # versions kept in full
HISTORY_STRIDE = 100  # of older ones, every hundredth
HISTORY_MOST = 30_000  # records

_SHARED = (
    ledger.LUA
    + events.LUA
    + scores.LUA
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
local function drop_blobs(key, position)
  for _, member in ipairs(redis.call('ZRANGEBYSCORE', key, '-inf', position)) do drop_blob(member) end
  redis.call('ZREMRANGEBYSCORE', key, '-inf', position)
end
local function records_of(segment) return SEGMENT .. string.match(segment, '^%x+') end
local function blobs_of(segment) return records_of(segment) .. ':blobs' end
local function drop_segment(segment)
  drop_blobs(blobs_of(segment), '+inf')
  redis.call('DEL', records_of(segment))
  redis.call('ZREM', PAST, segment)
end
local function drop_session()
  drop_blobs(BLOBS, '+inf')
  for _, segment in ipairs(redis.call('ZRANGE', PAST, 0, -1)) do drop_segment(segment) end
  if redis.call('EXISTS', HEAD, LOG, RECEIPTS, HISTORY, TOKENS) > 0 then
    redis.call('UNLINK', HEAD, LOG, RECEIPTS, HISTORY, TOKENS, SCORES .. 'evaluation', SCORES .. 'training')
  end
  if w.restores then return end
  redis.call('DEL', REVOKED)
  for _, trail in ipairs(trails) do redis.call('UNLINK', EVENTS .. trail) end
end
local function is_staged(body)
  if not body.blob then return true end
  if body.chunks == 0 then return not may_be_swept(body.blob) end
  for i = 0, body.chunks - 1 do
    if redis.call('TTL', CHUNK .. body.blob .. ':' .. i) < 0 then return false end
  end
  return true
end
local function adopt(body, key, position)
  if not body.blob then return end
  for i = 0, body.chunks - 1 do redis.call('PERSIST', CHUNK .. body.blob .. ':' .. i) end
  if body.chunks == 0 then enter_in_ledger(body.blob) end
  redis.call('ZADD', key, position, body.blob .. ':' .. body.chunks)
end
local function add_segment(new, record)
  redis.call('RPUSH', records_of(new.segment), record)
  adopt(new, blobs_of(new.segment), 0)
  redis.call('ZADD', PAST, new.last, new.segment)
  redis.call('HSET', HEAD, 'tidied', '')
end
local function is_withdrawn()
  return w.ticket and redis.call('GET', TICKET .. w.ticket) ~= w.attempt
end
"""
)

# ARGV after the header: the record, the receipt and the history record. For a new session, the rows that
# it starts with follow: see `Rows.flat`. Last comes a record for each segment in the header's `past`.
# The verdict 'trim' is 'ok' for a write whose scores took their kind past its bound.
COMMIT = Script(
    _SHARED
    + f"""
local head = redis.call('HGET', HEAD, 'head') or ''
if head == w.head then return ok end
if head ~= w.base then return {{'moved'}} end
if is_withdrawn() then return {{'withdrawn'}} end
if not is_staged(w) then return {{'unstaged'}} end
for _, new in ipairs(w.past or {{}}) do
  if not is_staged(new) then return {{'unstaged'}} end
end
if w.position == 1 then drop_session() end
-- These fail on a key of the wrong type, which must happen before the first write.
redis.call('HLEN', RECEIPTS)
redis.call('ZCARD', HISTORY)
if w.blob then redis.call('ZCARD', BLOBS) end
redis.call('RPUSH', LOG, ARGV[2])
adopt(w, BLOBS, w.position)
redis.call('HSET', HEAD, 'head', w.head, 'position', w.position, unpack(w.fields))
for i, new in ipairs(w.past or {{}}) do add_segment(new, ARGV[#ARGV - #w.past + i]) end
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
  for _, trail in ipairs(trails) do
    each_row(function(time, event) redis.call('ZADD', EVENTS .. trail, 'NX', time, event) end)
    trim_events(trail)
  end
  each_row(add_score)
end
for _, event in ipairs(w.events or {{}}) do add_event(event[1], event[2]) end
if w.scores then
  drop_scores(w.scores[1], w.scores[2])
  add_score(w.scores[1], w.scores[3])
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
if w.scores and has_too_many_scores(w.scores[1]) then ok[1] = 'trim' end
return ok
"""
)

# ARGV after the header: the snapshot's record. Its body is staged already, so a full Redis allows this.
# If the records that it replaces hold a kept version, they become a segment.
INSTALL = Script(
    _SHARED
    + f"""
local trimmed = tonumber(redis.call('HGET', HEAD, 'trimmed'))
if trimmed == w.position and redis.call('HGET', HEAD, 'snapshot') == ARGV[2] then return ok end
if not trimmed or w.position <= trimmed then return {{'moved'}} end
local record = redis.call('LINDEX', LOG, w.position - trimmed - 1)
if not record or string.sub(record, 1, {HEAD_LENGTH}) ~= w.head then return {{'moved'}} end
if not is_staged(w) then return {{'unstaged'}} end
if w.segment and redis.call('ZCOUNT', PAST, w.last, '+inf') == 0 then
  local records = records_of(w.segment)
  if trimmed > 0 then redis.call('RPUSH', records, redis.call('HGET', HEAD, 'snapshot')) end
  for _, entry in ipairs(redis.call('LRANGE', LOG, 0, w.position - trimmed - 1)) do
    redis.call('RPUSH', records, entry)
  end
  redis.call('ZRANGESTORE', blobs_of(w.segment), BLOBS, '-inf', w.position, 'BYSCORE')
  redis.call('ZREMRANGEBYSCORE', BLOBS, '-inf', w.position)
  redis.call('ZADD', PAST, w.last, w.segment)
  redis.call('HSET', HEAD, 'tidied', '')
end
drop_blobs(BLOBS, w.position)
adopt(w, BLOBS, w.position)
redis.call('LTRIM', LOG, w.position - trimmed, -1)
redis.call('HSET', HEAD, 'snapshot', ARGV[2], 'trimmed', w.position, 'format', {FORMAT})
if redis.call('HGET', HEAD, 'head') == w.head then redis.call('HSET', HEAD, 'compact_at', 0) end
return ok
""",
    when_full=True,
)

# Takes one version out of the segment `old`, or drops that segment, or both. ARGV[2] is the version's record.
SPLIT = Script(
    _SHARED
    + """
if not redis.call('ZSCORE', PAST, w.old) then return {'moved'} end
if w.new then
  for _, segment in ipairs(redis.call('ZRANGEBYSCORE', PAST, w.new.last, w.new.last)) do
    if segment ~= w.old then return {'moved'} end
  end
  if not is_staged(w.new) then return {'unstaged'} end
  add_segment(w.new, ARGV[2])
end
if w.drop then drop_segment(w.old) end
return ok
""",
    when_full=True,
)

# Spares the session the patrol's visits until its next write, unless a snapshot has come meanwhile.
TIDIED = Script(
    _SHARED
    + """
local head = redis.call('HMGET', HEAD, 'id', 'trimmed')
if head[1] ~= w.id or tonumber(head[2]) ~= w.trimmed then return ok end
if redis.call('EXISTS', PAST) == 0 then
  redis.call('HDEL', HEAD, 'tidied')
else
  redis.call('HSET', HEAD, 'tidied', w.head)
end
return ok
""",
    when_full=True,
)

# With `expires`, only if no write has renewed the session.
DELETE = Script(
    _SHARED
    + """
if redis.call('HGET', HEAD, 'id') ~= w.id then return ok end
if w.expires and redis.call('HGET', HEAD, 'expires') ~= w.expires then return {'moved'} end
if is_withdrawn() then return {'withdrawn'} end
drop_session()
if w.key then redis.call('SET', DELETED .. w.key, w.id, 'EX', w.remember_s) end
if w.ticket then redis.call('DEL', TICKET .. w.ticket) end
return ok
""",
    when_full=True,
)
