#!lua flags=no-writes
-- args: owner, name
-- returns: {the cache's id, some batches that may have answers which it lacks}, or nil

local cache = cache_named(args.owner, args.name)
return cache and {cache, redis.call('SRANDMEMBER', filling_key(cache), 1000)}
