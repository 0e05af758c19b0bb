#!lua flags=allow-oom
-- Take or renew the lease for writing to a cache; with lease_ms 0, hand it back.
--
-- args: cache, token, lease_ms
-- returns: "held" or "busy"; nil if there is no such cache

if not is_live_cache(args.cache) then return nil end
local writer, deadline = unpack(redis.call('HMGET', cache_key(args.cache), 'writer', 'writer_until'))
if writer and writer ~= args.token and tonumber(deadline) > now then return 'busy' end
redis.call('HSET', cache_key(args.cache), 'writer', args.token, 'writer_until', now + args.lease_ms)
return 'held'
