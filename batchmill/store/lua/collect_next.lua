#!lua flags=allow-oom
-- Find a batch that has answers for its cache. It then goes behind the others, in case that fails.
--
-- args: parcels (that a running batch must have sealed since its last turn)
-- returns: {batch, cache}, or nil

local LOOK_MS = 5000

for _, batch in ipairs(up_to(UNCOLLECTED, now)) do
  local cache = cache_to_fill(batch)
  if cache then
    redis.call('ZADD', UNCOLLECTED, now + LOOK_MS, batch)
    local state, collected = fields_of(batch, 'state', 'collected')
    if state ~= 'running' or redis.call('LLEN', sealed_key(batch)) - collected >= args.parcels then return {batch, cache} end
  else
    stop_filling(batch)
  end
end
return nil
