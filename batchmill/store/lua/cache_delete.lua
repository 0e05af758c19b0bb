#!lua flags=allow-oom
-- Remove a cache. The first call hides it, and a router finishes the job if the caller does not.
--
-- args: cache, and optionally unused_since, a condition on starting to delete
-- returns: some segments to delete before calling again

local cache = args.cache
local owner, name = unpack(redis.call('HMGET', cache_key(cache), 'owner', 'name'))
if is_live_cache(cache) then
  if is_spared(CACHE_AGES, cache, args.unused_since) then return {} end
  if args.unused_since and redis.call('EXISTS', filling_key(cache)) == 1 then
    redis.call('ZADD', CACHE_AGES, now, cache)
    return {}
  end
  redis.call('HDEL', CACHE_NAMES, length_prefixed(owner) .. name)
  redis.call('ZREM', CACHES, cache)
  redis.call('ZREM', caches_key(owner), cache)
  redis.call('ZADD', CACHE_AGES, 0, cache)
  drop_holdings(owner, cache)
end

local segments = redis.call('ZRANGE', segments_key(cache), 0, 199)
if #segments == 0 then
  redis.call('UNLINK', cache_key(cache), filling_key(cache))
  redis.call('ZREM', CACHE_AGES, cache)
end
return segments
