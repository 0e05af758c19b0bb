#!lua
-- args: owner, name, cache (an id for it, if it is new)
-- returns: its id

redis.call('SET', FORMAT, args.format, 'NX')
return use_cache(args.owner, args.name, args.cache)
