#!lua flags=allow-oom
-- Stop a batch and keep its results. Replicas find out when they next renew their leases.
-- A ticket that is still being validated never becomes a batch.
--
-- args: batch
-- returns: 1, or 0 if there is no such batch

local state = state_of(args.batch)
if not is_published(state) then
  if ticket_state(args.batch) == 'validating' then end_ticket(args.batch, 'cancelled') end
  return ticket_state(args.batch) and 1 or 0
end
if state == 'running' then finish(args.batch, 'cancelled') end
return 1
