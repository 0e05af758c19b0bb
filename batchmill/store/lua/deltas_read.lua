#!lua flags=allow-oom
-- Read on in a direct answer, and say that its caller is still there.
--
-- args: batch, start (how many writes have been read), count, alive_ms
-- returns: {the batch's state, or "lost" if its writer has lost the row, or why it is paused; 1 if
--          a replica holds it; the next writes}; nil if there is no such batch

local batch = args.batch
local state, paused, writer = fields_of(batch, 'state', 'paused', 'writer')
if not is_published(state) then return nil end

redis.call('ZADD', state == 'running' and DEADLINES or EXPIRY, now + args.alive_ms, batch)
-- The router that would end a lease may have gone with the replica.
local is_held = tonumber(redis.call('ZSCORE', LEASES, batch .. ':0') or 0) > now
if state == 'running' and writer and not (is_held and holds_lease({batch = batch, parcel = 0, token = writer})) then
  state = 'lost'
end
local writes = args.count > 0 and redis.call('LRANGE', deltas_key(batch), args.start, args.start + args.count - 1)
return {state == 'running' and paused or state, is_held and 1 or 0, writes or {}}
