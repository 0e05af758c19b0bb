#!lua flags=no-writes
-- A page of caches, newest first.
--
-- args: optionally after, and owner (without which they are everyone's)
-- returns: a list of {id, name, owner, entries, bytes, when it was made, when it was used}

local found, index = {}, args.owner and caches_key(args.owner) or CACHES
local from = args.after and '(' .. args.after or '+'
for i, cache in ipairs(redis.call('ZRANGE', index, from, '-', 'BYLEX', 'REV', 'LIMIT', 0, 200)) do
  local name, owner, entries, created = unpack(redis.call('HMGET', cache_key(cache), 'name', 'owner', 'entries', 'created'))
  local bytes = redis.call('HGET', holdings_key('bytes', owner), cache)
  local used = redis.call('ZSCORE', CACHE_AGES, cache)
  found[i] = {cache, name, owner, tonumber(entries or 0), tonumber(bytes or 0), tonumber(created), tonumber(used)}
end
return found
