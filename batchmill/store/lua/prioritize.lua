#!lua flags=allow-oom
-- Change a batch's priority. Rows that replicas hold already are not called back. What an admin
-- raises passes other owners' batches, and what an admin lowers its owner cannot raise again.
--
-- args: batch, priority, as_admin
-- returns: "done", "ceiling", or the state of a ticket that has no batch; nil if there is no such batch

local batch = args.batch
local state, before, ceiling = fields_of(batch, 'state', 'priority', 'ceiling')
if not is_published(state) then return ticket_state(batch) end
if not args.as_admin and ceiling and args.priority > tonumber(ceiling) then return 'ceiling' end

if args.as_admin and args.priority > tonumber(before) then
  redis.call('HSET', batch_key(batch), 'granted', args.priority)
  redis.call('HDEL', batch_key(batch), 'ceiling')
elseif args.as_admin and args.priority < tonumber(before) then
  redis.call('HSET', batch_key(batch), 'ceiling', args.priority)
end
redis.call('HSET', batch_key(batch), 'priority', args.priority)
reorder(batch)
return 'done'
