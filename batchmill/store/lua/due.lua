#!lua flags=allow-oom
-- args: optionally retention_ms, how long to keep a batch after its end
-- returns: some of the batches and drafts that are due for deletion

local MOST = 500

if args.retention_ms then
  local before = now - args.retention_ms
  for _, batch in ipairs(redis.call('ZRANGE', ENDED, '-inf', before, 'BYSCORE', 'LIMIT', 0, MOST)) do
    redis.call('ZREM', ENDED, batch)
    redis.call('ZADD', EXPIRY, now, batch)
  end
end
return redis.call('ZRANGE', EXPIRY, '-inf', now, 'BYSCORE', 'LIMIT', 0, MOST)
