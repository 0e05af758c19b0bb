#!lua flags=allow-oom
-- Before a program starts, cancel the batches of those that have died while they filled its cache.
-- Both would otherwise pay for the same calls, and the cache could keep a sample that nobody used.
--
-- args: owner, name (the cache's), silent_ms, and since: what the first of these calls gave
-- returns: {since, how many programs have not been heard since then, and may yet be}

local since, doubtful = args.since or now, 0
local cache = cache_named(args.owner, args.name)
for _, batch in ipairs(cache and redis.call('SRANDMEMBER', filling_key(cache), 1000) or {}) do
  local open, heard = fields_of(batch, 'open', 'heard')
  if open and tonumber(heard) <= since then
    if now - heard > args.silent_ms then finish(batch, 'cancelled') else doubtful = doubtful + 1 end
  end
end
return {since, doubtful}
