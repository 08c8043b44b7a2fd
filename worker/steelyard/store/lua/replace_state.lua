-- Atomically replaces all records and counters with the staged hashes KEYS[6] and KEYS[7], which must have
-- ARGV[5] and ARGV[6] fields, unless the store has been written to since the caller read it.
-- ARGV[7] and ARGV[8] are the origin of the staged state. Without them it is new, and starts an epoch.

local record_count, counter_count = tonumber(ARGV[5]), tonumber(ARGV[6])

if mirror_epoch ~= meta.epoch or mirror_head ~= meta.head or is_leased_by_other()
  or redis.call('HLEN', KEYS[6]) ~= record_count or redis.call('HLEN', KEYS[7]) ~= counter_count then
  redis.call('UNLINK', KEYS[6], KEYS[7])
  return build_reply(false, 'stale')
end

local function replace_hash(key, staged_key, field_count)
  redis.call('UNLINK', key)
  if field_count > 0 then
    redis.call('RENAME', staged_key, key)
    redis.call('PERSIST', key)
  end
end

replace_hash(RECORDS, KEYS[6], record_count)
replace_hash(COUNTERS, KEYS[7], counter_count)
-- The gap in the feed makes every other worker compare its origin with the store's.
redis.call('UNLINK', FEED)
set_meta({format = FORMAT, head = meta.head + 1, checked = 1})
if not ARGV[7] then begin_epoch(0, 1) end
local origin_epoch, origin_head = tonumber(ARGV[7] or meta.epoch), tonumber(ARGV[8] or meta.head)
set_meta({origin_epoch = origin_epoch, origin_head = origin_head, base_epoch = origin_epoch, base_head = origin_head})
release_lease()
return build_reply({}, 'committed')
