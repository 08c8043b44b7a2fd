-- Begins every script that reads the change feed. It detects that Redis may have lost writes.
--
-- head    the end of the feed, as a count of bytes
-- epoch   a period in which Redis cannot have lost a write: no restart, failover or flush
-- origin  the epoch and head of the last write, which identify the content of the records
-- base    the origin at the start of this epoch

local META, RECORDS, COUNTERS, FEED, HISTORY = KEYS[1], KEYS[2], KEYS[3], KEYS[4], KEYS[5]
local FORMAT, worker, mirror_epoch, mirror_head = tonumber(ARGV[1]), ARGV[2], tonumber(ARGV[3]), tonumber(ARGV[4])
-- A new epoch refuses commits for this long, so that a worker with a newer mirror can repair the store.
-- After a failover, it exceeds the socket timeout of workers that are still calling the old primary.
local GRACE_MS, FAILOVER_GRACE_MS, GRACE_EXTENSION_MS = 2000, 3750, 1000
local STRING_FIELDS = {lineage = true, lease_owner = true, lease_waiter = true}

local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local replication = redis.call('INFO', 'replication')
-- The replication id changes when Redis restarts or a replica is promoted.
local lineage = string.match(replication, 'master_replid:(%x+)')
local _, online_replica_count = string.gsub(replication, 'state=online', '')

local meta = {replica_count = 0, lease_waiter = '', waiter_until = 0, serial_until = 0, serial_ms = 0}
local stored_meta = redis.call('HGETALL', META)
for i = 1, #stored_meta, 2 do
  local name, value = stored_meta[i], stored_meta[i + 1]
  meta[name] = STRING_FIELDS[name] and value or tonumber(value)
end

local function set_meta(fields)
  local arguments = {}
  for name, value in pairs(fields) do
    meta[name] = value
    arguments[#arguments + 1] = name
    arguments[#arguments + 1] = value
  end
  redis.call('HSET', META, unpack(arguments))
end

-- For what a new epoch resets anyway: it skips the append-only file, and so the fsync, and the replicas.
local function call_unlogged(write, ...)
  redis.set_repl(redis.REPL_NONE)
  write(...)
  redis.set_repl(redis.REPL_ALL)
end

if meta.format and meta.format > FORMAT then
  return redis.error_reply('FORMAT the store has format ' .. meta.format .. ', and this release reads ' .. FORMAT)
end
if not meta.format then
  redis.call('DEL', FEED, HISTORY)
  set_meta({format = FORMAT, epoch = 0, lineage = '', head = 0, history_head = 0, origin_epoch = 0, origin_head = 0})
end

local function begin_epoch(closed_until, checked)
  local newest_entry = redis.call('XREVRANGE', HISTORY, '+', '-', 'COUNT', 1)[1]
  redis.call('UNLINK', FEED)
  set_meta({
    checked = checked, history_head = newest_entry and tonumber(string.match(newest_entry[1], '%d+')) or 0,
    epoch = math.max(now, meta.epoch + 1, mirror_epoch + 1), lineage = lineage,
    base_epoch = meta.origin_epoch, base_head = meta.origin_head, closed_until = closed_until,
    barrier = 0, lease_owner = '', lease_until = 0, waiter_until = 0, serial_until = 0,
  })
end

if meta.lineage ~= lineage or mirror_epoch > meta.epoch or (mirror_epoch == meta.epoch and mirror_head > meta.head) then
  -- A restart can also keep the old replication id, but that process has never been a replica.
  local is_promoted = meta.lineage == string.match(replication, 'master_replid2:(%x+)')
    and not string.find(redis.call('INFO', 'stats'), 'total_net_repl_input_bytes:0\r', 1, true)
  if is_promoted then
    set_meta({replica_count = 0})
    begin_epoch(now + FAILOVER_GRACE_MS, meta.checked)
  else
    -- With `checked` 0, the first worker rewrites the state: see store/recovery.py.
    begin_epoch(now + GRACE_MS, 0)
  end
end
-- It never falls by itself: a primary that is cut off from its replicas must not take them for removed.
if online_replica_count > meta.replica_count then set_meta({replica_count = online_replica_count}) end
-- An expired timer is cleared, so that it stays expired if the clock is set back.
if 0 < meta.closed_until and meta.closed_until <= now then set_meta({closed_until = 0}) end
if 0 < meta.lease_until and meta.lease_until <= now then call_unlogged(set_meta, {lease_until = 0}) end

local function extend_grace_period()
  set_meta({closed_until = math.max(meta.closed_until, now + GRACE_EXTENSION_MS)})
end

local function has_lease()
  return meta.lease_until > 0 and meta.lease_owner == worker
end

local function is_leased_by_other()
  return meta.lease_until > 0 and meta.lease_owner ~= worker
end

-- A waiting worker gets the lease for long enough to poll once more and extend it.
local function release_lease()
  if not has_lease() then return end
  local lease_until = meta.waiter_until > now and meta.waiter_until or 0
  call_unlogged(set_meta, {lease_owner = meta.lease_waiter, lease_until = lease_until, waiter_until = 0})
end

local function format_entry_id(offset)
  return string.format('%d-0', offset)
end

-- Returns the writes and the response entry of each commit that the mirror lacks, alternating; or false if
-- some are gone and it must be reloaded.
local function read_new_entries()
  if mirror_epoch ~= meta.epoch then return false end
  local values = {}
  if mirror_head == meta.head then return values end
  local entries = redis.call('XRANGE', FEED, format_entry_id(mirror_head + 1), '+')
  for i, entry in ipairs(entries) do values[2 * i - 1], values[2 * i] = entry[2][2], entry[2][4] end
  return entries[1] ~= nil and entries[1][1] == format_entry_id(mirror_head + #values[1] + #values[2]) and values
end

-- Returns a StoreStatus (store/redis_store.py), the feed entries and this commit's response entry.
local function build_reply(entries, verdict, details, response_entry)
  return {cmsgpack.pack({
    now, meta.format, meta.epoch, meta.head, {meta.origin_epoch, meta.origin_head}, {meta.base_epoch, meta.base_head},
    meta.closed_until > 0, meta.checked > 0, has_lease(), is_leased_by_other(), meta.replica_count,
    entries and true or false, verdict or '', details or {},
  }), entries or {}, response_entry or ''}
end
