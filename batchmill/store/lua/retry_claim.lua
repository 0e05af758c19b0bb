#!lua flags=allow-oom
-- Take over a stored retry whose lease has run out. If a reply is lost, this lease runs out too.
--
-- args: token, lease_ms
-- returns: its batch, or nil if there is none
local batch = redis.call('ZRANGE', RETRYING, '-inf', now, 'BYSCORE', 'LIMIT', 0, 1)[1]
if not batch then return nil end
redis.call('HSET', batch_key(batch), 'retry', args.token)
redis.call('ZADD', RETRYING, now + args.lease_ms, batch)
return batch
