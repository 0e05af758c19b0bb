#!lua flags=allow-oom
-- Store a retry whole, and hold its batch still, so that parcels can be reopened. The batch takes no
-- commits until `retry_end`. If one is stored already, a plain or an equal retry takes that over.
--
-- args: batch, id (the same each time that one call is sent again), is_plain, as_admin, token, lease_ms
-- payload: the retry's order
-- returns: "held"; "done" if this one has ended already; "running"; "admin" if an admin has
--          paused it; "program" if it is a program's; nil if there is no such batch
local batch = args.batch
local fields = read_hash(batch_key(batch))
if not is_published(fields.state) then return nil end
if fields.program then return 'program' end
if fields.retried == args.id then return 'done' end
if fields.admin_paused and not args.as_admin then return 'admin' end
if fields.retry then
  if not (args.is_plain or fields.retry_order == ARGV[2]) then return 'running' end
else
  if fields.state == 'running' and not fields.paused then return 'running' end
  -- Which rows are to run is not known yet, so a retry is let in unless a quota is used up.
  local refusal = admission_error(fields.owner, fields.state == 'running' and 0 or 1)
  if refusal then return refusal end

  withdraw(batch)
  redis.call('HINCRBY', batch_key(batch), 'retries', 1)
  redis.call('HSET', batch_key(batch), 'state', 'running', 'before', fields.state, 'retry_order', ARGV[2])
  redis.call('HSETNX', batch_key(batch), 'paused', 'retry')
  for _, index in ipairs({ENDED, EXPIRY, DEADLINES}) do redis.call('ZREM', index, batch) end
end
redis.call('HSET', batch_key(batch), 'retry', args.token, 'retry_id', args.id)
redis.call('ZADD', RETRYING, now + args.lease_ms, batch)
return 'held'
