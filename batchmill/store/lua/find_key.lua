#!lua flags=no-writes
-- args: owner, key
-- returns: the batch that has the key, or nil if it is free
return redis.call('HGET', KEYED, length_prefixed(args.owner) .. args.key)
