#!lua flags=no-writes
-- args: batch, parcel
-- returns: the parcel's records so far, in the order of their commits

return redis.call('LRANGE', key.staged(args.batch, args.parcel), 0, -1)
