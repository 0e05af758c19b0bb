#!lua flags=allow-oom
-- Let a batch run again, with a new budget of restarts.
--
-- args: batch, token

local state, retry = unpack(redis.call('HMGET', key.batch(args.batch), 'state', 'retry'))
if state == 'running' and retry == args.token then set_going(args.batch) end
