#!lua flags=no-writes
-- A page of a cache's segments.
--
-- args: cache, and optionally after
-- returns: a list of {id, origin, request, blocks, its place in the order of writing}

local found, from = {}, args.after and '(' .. args.after or '-'
for i, id in ipairs(redis.call('ZRANGE', segments_key(args.cache), from, '+', 'BYLEX', 'LIMIT', 0, 200)) do
  local origin, request, blocks, written =
    unpack(redis.call('HMGET', segment_key(id), 'origin', 'request', 'blocks', 'written'))
  found[i] = {id, origin, request or '{}', tonumber(blocks), tonumber(written or 0)}
end
return found
