#!lua flags=allow-oom
-- Pause a batch, or resume it. Rows that have begun finish either way.
--
-- args: batch, pause (false to resume), as_admin
-- returns: "done", or what prevents it: "retry", "admin", or the batch's state; nil if there is no
--          such batch

local batch = args.batch
enforce_deadline(batch)
local state, paused, retry, by_admin = fields_of(batch, 'state', 'paused', 'retry', 'admin_paused')
if not is_published(state) then return ticket_state(batch) end
if state ~= 'running' or retry then return retry and 'retry' or state end
if by_admin and not (args.pause or args.as_admin) then return 'admin' end

if args.pause then
  if args.as_admin then redis.call('HSET', batch_key(batch), 'admin_paused', 1) end
  if paused ~= 'restarts' then set_aside(batch, 'user') end
elseif paused == 'user' or paused == 'restarts' then
  redis.call('HDEL', batch_key(batch), 'restarts', 'admin_paused')
  unpause(batch)
end
return 'done'
