#!lua flags=allow-oom
-- Pause a batch, or resume it. Rows that have begun finish either way.
--
-- args: batch, pause (false to resume)
-- returns: "done", or what prevents it: "retry", or the batch's state; nil if there is no such batch

local batch = args.batch
enforce_deadline(batch)
local state, paused, retry = fields_of(batch, 'state', 'paused', 'retry')
if not is_published(state) then return ticket_state(batch) end
if state ~= 'running' or retry then return retry and 'retry' or state end

if args.pause and paused ~= 'restarts' then
  set_aside(batch, 'user')
elseif not args.pause and (paused == 'user' or paused == 'restarts') then
  redis.call('HDEL', batch_key(batch), 'restarts')
  unpause(batch)
end
return 'done'
