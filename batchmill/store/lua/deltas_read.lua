#!lua flags=allow-oom
-- Read on in a direct answer, and say that its caller is still there.
--
-- args: batch, start (how many writes have been read), count, alive_ms
-- returns: {the batch's state, or "lost" if its writer has lost the row, or why it is paused; 1 if
--          a replica has taken it; the next writes}; nil if there is no such batch

local batch = args.batch
local state, paused, writer, started =
  unpack(redis.call('HMGET', batch_key(batch), 'state', 'paused', 'writer', 'started'))
if not is_published(state) then return nil end

redis.call('ZADD', state == 'running' and DEADLINES or EXPIRY, now + args.alive_ms, batch)
if state == 'running' and writer and redis.call('HGET', work_key(batch, 0), 'token') ~= writer then
  state = 'lost'
end
local writes = args.count > 0 and redis.call('LRANGE', deltas_key(batch), args.start, args.start + args.count - 1)
return {state == 'running' and paused or state, started and 1 or 0, writes or {}}
