#!lua flags=allow-oom
-- Change a batch's priority. Rows that replicas hold already are not called back.
--
-- args: batch, priority, limited (true if the owner's max_priority applies)
-- returns: "done", or the state of a ticket that has no batch; nil if there is no such batch

local batch = args.batch
local fields = read_hash(batch_key(batch))
if not is_published(fields.state) then return ticket_state(batch) end
local refusal = args.limited and quota_error('max_priority', fields.owner, args.priority)
if refusal then return refusal end

local queued = {}
for name in pairs(rows_left(fields)) do
  if redis.call('ZSCORE', turns_key(name, fields.priority, fields.owner), batch) then
    dequeue(batch, name)
    queued[#queued + 1] = name
  end
end
redis.call('HSET', batch_key(batch), 'priority', args.priority)
for _, name in ipairs(queued) do enqueue(batch, name) end
return 'done'
