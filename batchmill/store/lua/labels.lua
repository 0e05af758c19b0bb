#!lua flags=no-writes
-- args: batch
-- returns: JSON of its labels, which can be large, and so are read apart from its state
return redis.call('HGET', parcels_key(args.batch), 'labels') or '{}'
