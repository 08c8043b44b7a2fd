#!lua flags=no-writes
-- Scans a bounded number of bytes backward from the entry id ARGV[1]. Returns the id at which to continue
-- ('' at the end) and the entries that contain the string ARGV[2].

local MAX_SCANNED_BYTES, MAX_MATCHED_BYTES = 2 * 1024 * 1024, 128 * 1024
local start_id, needle, scanned_bytes, matched_bytes, matches = ARGV[1], ARGV[2], 0, 0, {}
while scanned_bytes < MAX_SCANNED_BYTES and matched_bytes < MAX_MATCHED_BYTES do
  local entries = redis.call('XREVRANGE', KEYS[1], start_id, '-', 'COUNT', 32)
  if #entries == 0 then return {'', matches} end
  for _, entry in ipairs(entries) do
    local events = entry[2][2]
    start_id, scanned_bytes = '(' .. entry[1], scanned_bytes + #events
    if string.find(events, needle, 1, true) then
      matches[#matches + 1] = {entry[1], events, entry[2][4]}
      matched_bytes = matched_bytes + #events
      if matched_bytes >= MAX_MATCHED_BYTES then break end
    end
  end
end
return {start_id, matches}
