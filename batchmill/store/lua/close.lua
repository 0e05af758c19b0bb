#!lua flags=allow-oom
-- Let an open batch take no more parcels, so that it completes with its last row.
--
-- args: batch
-- returns: 1, or 0 if there is no such batch
local batch = args.batch
local state, total, retry = fields_of(batch, 'state', 'total', 'retry')
if not is_published(state) then return 0 end
if redis.call('HDEL', batch_key(batch), 'open') == 1 and not retry and rows_done(batch) == tonumber(total) then
  finish(batch, 'completed')
end
return 1
