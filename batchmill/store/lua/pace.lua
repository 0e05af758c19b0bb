#!lua flags=allow-oom
-- Keep what was measured of a model, for whichever service next wakes it.
--
-- args: model
-- payload: its pace, as JSON

redis.call('HSET', PACES, args.model, ARGV[2])
