#!lua flags=allow-oom
-- Extend the lease on a batch's stored retry, and read that.
--
-- args: batch, token, lease_ms
-- returns: {its order, the next parcel to look at, why the batch is paused, its storage}; nil if the
--          lease is gone
local token, order, next_parcel, paused = fields_of(args.batch, 'retry', 'retry_order', 'retry_next', 'paused')
if token ~= args.token or state_of(args.batch) ~= 'running' then return nil end
redis.call('ZADD', RETRYING, now + args.lease_ms, args.batch)
return {order, tonumber(next_parcel or 0), paused, storage_of(args.batch)}
