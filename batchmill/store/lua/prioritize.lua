#!lua flags=allow-oom
-- Change a batch's priority. Rows that replicas hold already are not called back. What an admin
-- raises or confirms passes other owners' batches. What an admin lowers its owner cannot raise,
-- until an admin has brought it back to all that the owner is granted.
--
-- args: batch, priority, as_admin
-- returns: "done", "ceiling", or the state of a ticket that has no batch; nil if there is no such batch

local batch = args.batch
local state, before, ceiling, owner = fields_of(batch, 'state', 'priority', 'ceiling', 'owner')
if not is_published(state) then return ticket_state(batch) end
if not args.as_admin and ceiling and args.priority > tonumber(ceiling) then return 'ceiling' end

if args.as_admin then
  local is_lowered = args.priority < tonumber(before)
  if not is_lowered then redis.call('HSET', batch_key(batch), 'granted', args.priority) end
  if is_lowered or (ceiling and args.priority < (limits_of(owner).max_priority or math.huge)) then
    redis.call('HSET', batch_key(batch), 'ceiling', args.priority)
  else
    redis.call('HDEL', batch_key(batch), 'ceiling')
  end
end
redis.call('HSET', batch_key(batch), 'priority', args.priority)
reorder(batch)
return 'done'
