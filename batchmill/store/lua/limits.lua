#!lua flags=allow-oom
-- Replace every owner's limits, or the room that each has unless its limits say otherwise. Batches
-- that wait for tokens are looked at again.
--
-- args: either limits (owner -> JSON) and if_missing (true to do nothing if there are any), or room
--       (JSON) and keep_ms

if args.room then return redis.call('SET', ROOM, args.room, 'PX', args.keep_ms) end
if args.if_missing and redis.call('EXISTS', LIMITS) == 1 then return end
redis.call('DEL', LIMITS)
for owner, limits in pairs(args.limits) do redis.call('HSET', LIMITS, owner, limits) end
for _, batch in ipairs(redis.call('ZRANGE', OUT_OF_TOKENS, 0, -1)) do redis.call('ZADD', OUT_OF_TOKENS, now, batch) end
