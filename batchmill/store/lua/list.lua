#!lua flags=no-writes
-- args: index ("batches", or for tickets without one "validating" or "ended"), start, count
-- returns: a page of its ids, newest first

local indexes = {batches = LISTED, validating = VALIDATING, ended = TICKET_AGES}
return redis.call('ZRANGE', indexes[args.index], args.start, args.start + args.count - 1, 'REV')
