-- Returns the new feed entries. ARGV[5] is a LeaseMode (store/redis_store.py), ARGV[6] the lease's duration in ms.

local MIN_SERIAL_MS, MAX_SERIAL_MS, WAITER_MS = 2000, 32000, 100
local mode, lease_ms = ARGV[5], tonumber(ARGV[6])

if mode == 'serialize' and meta.serial_until <= now then
  -- Conflicts that resume right after a serial period double the next one.
  local has_resumed = now < meta.serial_until + MIN_SERIAL_MS
  local serial_ms = has_resumed and math.min(2 * meta.serial_ms, MAX_SERIAL_MS) or MIN_SERIAL_MS
  call_unlogged(set_meta, {serial_until = now + serial_ms, serial_ms = serial_ms})
elseif mode == 'repair' then
  extend_grace_period()
end

if mode == 'keep' then
  return build_reply(read_new_entries())
elseif mode == 'release' or (mode == 'follow' and meta.serial_until <= now and not is_leased_by_other()) then
  release_lease()
elseif not is_leased_by_other() then
  call_unlogged(set_meta, {lease_owner = worker, lease_until = now + lease_ms})
elseif meta.waiter_until <= now or meta.lease_waiter == worker then
  call_unlogged(set_meta, {lease_waiter = worker, waiter_until = now + WAITER_MS})
end
return build_reply(read_new_entries())
