#!lua flags=allow-oom
-- Stop a batch and keep its results. Replicas find out when they next renew their leases.
--
-- args: batch
-- returns: 1, or 0 if there is no such batch

local state = state_of(args.batch)
if not is_published(state) then return 0 end
if state == 'running' then finish(args.batch, 'cancelled') end
return 1
