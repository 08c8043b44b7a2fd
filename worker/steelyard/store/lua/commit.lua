-- Validates a batch of transactions and writes those that pass. It knows nothing about scheduling.
-- Redis does not roll back, so all validation precedes the first write.
--
-- ARGV[5] is a CommitBatch (store/redis_store.py) and ARGV[6] the history entry. An exclusive batch has no
-- guards and comes already merged: ARGV[7] is its feed entry, then follow the stored responses of each
-- message, and then pairs of an owner and its counters.

local TOKEN_LENGTH, FEED_BYTES, HISTORY_BYTES = 20, 64 * 1024 * 1024, 64 * 1024 * 1024
local batch, history_entry = cmsgpack.unpack(ARGV[5]), ARGV[6]
local dedup_keys, EMPTY = batch.dedup_keys, {}

-- Runs `command [key] values[first..]` in chunks, because `unpack` fails at about 8,000 values.
local function call_in_chunks(command, key, values, first)
  local results, offset = {}, (first or 1) - 1
  for start = offset + 1, #values, 1000 do
    local stop = math.min(start + 999, #values)
    local reply = key and redis.call(command, key, unpack(values, start, stop))
      or redis.call(command, unpack(values, start, stop))
    for i = 1, type(reply) == 'table' and #reply or 0 do results[start + i - 1] = reply[i] end
  end
  return results
end

local entries = read_new_entries()
if not entries or meta.closed_until > 0 or now > batch.not_after_ms
  or (batch.is_exclusive and mirror_head < meta.head)
  or (batch.has_writes and (is_leased_by_other() or mirror_head < meta.barrier)) then
  release_lease()
  return build_reply(entries, 'stale')
end

if meta.replica_count > 0 then
  local required_count = math.ceil(meta.replica_count / 2)
  if online_replica_count < required_count then
    release_lease()
    return redis.error_reply(string.format(
      'NOREPLICAS %d of %d replicas are online, and a commit needs %d', online_replica_count, meta.replica_count, required_count))
  end
  -- WAIT covers only a connection's own writes, and even a read may depend on a write that is not replicated.
  set_meta({replica_count = meta.replica_count})
end

-- A message that another worker has responded to invalidates the batch, since later calls depend on its effect.
local response_keys, duplicates = {}, {}
for i, dedup_key in ipairs(dedup_keys) do response_keys[i] = batch.responses_prefix .. dedup_key end
local responses = call_in_chunks('MGET', nil, response_keys)
for i, packed in ipairs(responses) do
  if packed then
    responses[i] = cmsgpack.unpack(packed)
    if #responses[i] > 2 * batch.response_counts[i] then duplicates[#duplicates + 1] = {i - 1, responses[i]} end
  end
end
if #duplicates > 0 then
  release_lease()
  return build_reply(entries, 'duplicate', duplicates)
end

if batch.lock_ms then
  local lock_key = response_keys[1] .. ':lock'
  if (redis.call('MGET', lock_key)[1] or worker) ~= worker then return build_reply(entries, 'locked') end
  redis.call('SET', lock_key, worker, 'PX', batch.lock_ms)
end

local function check_guards(tokens, counters, deltas, versions, limits, bounds)
  for key, token in pairs(versions) do
    if tokens[key] ~= token then return false end
  end
  for owner, max_values in pairs(limits) do
    local values = counters[owner]
    for name, delta in pairs(deltas[owner] or EMPTY) do
      if delta > 0 and max_values[name] and (values[name] or 0) + delta > max_values[name] then return false end
    end
  end
  for _, bound in ipairs(bounds) do
    local value = counters[bound[1]][bound[2]] or 0
    if value < bound[3] or value > bound[4] then return false end
  end
  return true
end

-- Returns the version token of every record, and the counters of every owner, that `transactions` depend on.
local function read_guarded_state(transactions)
  local tokens, counters, keys, owners = {}, {}, {}, {}
  local function add_owner(owner)
    if not counters[owner] then
      counters[owner] = {}
      owners[#owners + 1] = owner
    end
  end
  for _, transaction in ipairs(transactions) do
    for key in pairs(transaction[6] or EMPTY) do
      if not tokens[key] then
        tokens[key] = ''
        keys[#keys + 1] = key
      end
    end
    for owner in pairs(transaction[5] or EMPTY) do add_owner(owner) end
    for _, bound in ipairs(transaction[8] or EMPTY) do add_owner(bound[1]) end
  end
  for i, record in ipairs(call_in_chunks('HMGET', RECORDS, keys)) do
    if record then tokens[keys[i]] = string.sub(record, 1, TOKEN_LENGTH) end
  end
  for i, packed in ipairs(call_in_chunks('HMGET', COUNTERS, owners)) do
    if packed then counters[owners[i]] = cmsgpack.unpack(packed) end
  end
  return tokens, counters
end

-- A transaction is: message index, call index, response; if it writes, also writes, deltas, versions, limits, bounds.
-- Returns the merged writes, counters and responses of those that pass, and the indices of the others.
local function validate_transactions(transactions)
  local tokens, counters = read_guarded_state(transactions)
  local writes, changed_counters, changed_responses, failed_indices = {}, {}, {}, {}
  for i, transaction in ipairs(transactions) do
    local message, own_writes, deltas = transaction[1] + 1, transaction[4], transaction[5]
    -- A response without writes, such as a rejection, may depend on any earlier transaction.
    if (not own_writes and #failed_indices == 0)
      or (own_writes and check_guards(tokens, counters, deltas, transaction[6], transaction[7], transaction[8])) then
      for key, record in pairs(own_writes or EMPTY) do
        writes[key] = record
        tokens[key] = string.sub(record, 1, TOKEN_LENGTH)
      end
      for owner, amounts in pairs(deltas or EMPTY) do
        local values = counters[owner]
        changed_counters[owner] = values
        for name, delta in pairs(amounts) do
          local value = (values[name] or 0) + delta
          values[name] = value ~= 0 and value or nil
        end
      end
      if message > 0 then
        local list = responses[message] or {}
        responses[message], changed_responses[message] = list, list
        list[#list + 1] = transaction[2]
        list[#list + 1] = transaction[3]
      end
    else
      failed_indices[#failed_indices + 1] = i - 1
    end
  end
  for owner, values in pairs(changed_counters) do changed_counters[owner] = next(values) and cmsgpack.pack(values) or '' end
  return writes, changed_counters, changed_responses, failed_indices
end

-- An empty value deletes its field.
local function update_hash(key, values)
  local pairs_to_set, fields_to_delete, length = {}, {}, 0
  for field, value in pairs(values) do
    if value == '' then
      fields_to_delete[#fields_to_delete + 1] = field
    else
      pairs_to_set[length + 1], pairs_to_set[length + 2], length = field, value, length + 2
    end
  end
  call_in_chunks('HSET', key, pairs_to_set)
  call_in_chunks('HDEL', key, fields_to_delete)
end

-- An entry's id is the offset of its end, so that a stream is trimmed by bytes and a gap is detectable.
local function append_entry(stream, new_head, max_bytes, ...)
  redis.call('XADD', stream, 'MINID', '~', format_entry_id(math.max(new_head - max_bytes, 0)), format_entry_id(new_head), ...)
end

local meta_updates, failed_indices, packed_responses = {}, {}, {}
local writes, feed_entry

if batch.is_exclusive then
  if batch.has_writes then writes, feed_entry = cmsgpack.unpack(ARGV[7]), ARGV[7] end
  call_in_chunks('HSET', COUNTERS, ARGV, 8 + #dedup_keys)
  call_in_chunks('HDEL', COUNTERS, batch.emptied_owners or EMPTY)
  for i, dedup_key in ipairs(dedup_keys) do packed_responses[dedup_key] = ARGV[7 + i] end
else
  local counters, changed_responses
  writes, counters, changed_responses, failed_indices = validate_transactions(batch.transactions or EMPTY)
  feed_entry = next(writes) and cmsgpack.pack(writes)
  update_hash(COUNTERS, counters)
  for i, list in pairs(changed_responses) do packed_responses[dedup_keys[i]] = cmsgpack.pack(list) end
end
for dedup_key, packed in pairs(packed_responses) do
  redis.call('SET', batch.responses_prefix .. dedup_key, packed, 'PX', batch.responses_ttl_ms)
end
-- Workers keep this entry, and hand it to restore_responses.lua after a data loss.
local response_entry = next(packed_responses) and cmsgpack.pack(packed_responses) or ''
if feed_entry then
  local head = meta.head + #feed_entry + #response_entry
  call_unlogged(append_entry, FEED, head, FEED_BYTES, 'writes', feed_entry, 'responses', response_entry)
  update_hash(RECORDS, writes)
  meta_updates = {head = head, origin_epoch = meta.epoch, origin_head = head, barrier = batch.has_barrier and head or nil}
end
if history_entry ~= '' then
  meta_updates.history_head = meta.history_head + #history_entry
  append_entry(HISTORY, meta_updates.history_head, HISTORY_BYTES, 'events', history_entry, 'failed', cmsgpack.pack(failed_indices))
end
if next(meta_updates) then set_meta(meta_updates) end
if not batch.keeps_lease then release_lease() end
return build_reply(entries, 'committed', failed_indices, response_entry)
