#!lua flags=allow-oom
-- Extend the lease on a batch's stored retry, and read that. With no batch, take over any whose
-- lease has run out. If a reply is lost, this lease runs out too.
--
-- args: token, lease_ms, and optionally batch
-- returns: {the batch, its order, the next parcel to look at, why it is paused, its storage}; nil
--          if the lease is gone, or there is none to take
local batch = args.batch or redis.call('ZRANGE', RETRYING, '-inf', now, 'BYSCORE', 'LIMIT', 0, 1)[1]
if not batch then return nil end
if not args.batch then redis.call('HSET', batch_key(batch), 'retry', args.token) end
local token, order, next_parcel, paused = fields_of(batch, 'retry', 'retry_order', 'retry_next', 'paused')
if token ~= args.token or state_of(batch) ~= 'running' then return nil end
redis.call('ZADD', RETRYING, now + args.lease_ms, batch)
return {batch, order, tonumber(next_parcel or 0), paused, storage_of(batch)}
