#!lua flags=no-writes
-- Each ARGV is a command line, with KEY for one of the fleet's keys. Returns the indices of the commands
-- that this user may not run.

local denied_indices = {}
for i, line in ipairs(ARGV) do
  local words = {}
  for word in string.gmatch(line, '[^ |]+') do words[#words + 1] = word == 'KEY' and KEYS[1] or word end
  if not redis.acl_check_cmd(unpack(words)) then denied_indices[#denied_indices + 1] = i - 1 end
end
return denied_indices
