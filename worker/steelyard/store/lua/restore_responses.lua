-- Stores again the responses that Redis has lost. ARGV[5] is the prefix of their keys. Then follow pairs of a
-- response entry, as commit.lua writes it, and its remaining lifetime in ms.

for i = 6, #ARGV, 2 do
  for dedup_key, packed in pairs(cmsgpack.unpack(ARGV[i])) do
    local key = ARGV[5] .. dedup_key
    -- A message's responses only grow, so the longest copy is the latest.
    if #(redis.call('MGET', key)[1] or '') < #packed then redis.call('SET', key, packed, 'PX', ARGV[i + 1]) end
  end
end
if meta.closed_until > 0 then extend_grace_period() end
return build_reply(false)
