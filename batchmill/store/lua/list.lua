#!lua flags=no-writes
-- args: start, count
-- returns: a page of the listed batches, newest first

return redis.call('ZRANGE', LISTED, args.start, args.start + args.count - 1, 'REV')
