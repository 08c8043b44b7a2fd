#!lua flags=no-writes
-- Returns the head of the feed, and all counters at that head.

return {redis.call('HGET', KEYS[1], 'head') or '0', redis.call('HGETALL', KEYS[2])}
