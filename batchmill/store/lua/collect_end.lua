#!lua flags=allow-oom
-- Note how far a batch's answers are in its cache.
--
-- args: batch, after and end (as `collect_read` gave them)

local batch = args.batch
if not cache_to_fill(batch) then return end
local state, collected, retries = fields_of(batch, 'state', 'collected', 'retries')
redis.call('HSET', batch_key(batch), 'collected', math.max(collected, args.after))
if state == 'running' or args['end'] ~= (retries or '0') then return redis.call('ZADD', UNCOLLECTED, now, batch) end
if state == 'completed' then redis.call('HSET', batch_key(batch), 'collected_whole', 1) end
stop_filling(batch)
