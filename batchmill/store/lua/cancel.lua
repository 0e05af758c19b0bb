#!lua flags=allow-oom
-- Stop a batch and keep its results. Replicas find out when they next renew their leases.
--
-- args: batch
-- returns: 1, or 0 if there is no such batch

local fields = read_hash(key.batch(args.batch))
if not is_published(fields.state) then return 0 end
if fields.state == 'running' then
  withdraw(args.batch, fields)
  finish(args.batch, 'cancelled')
end
return 1
