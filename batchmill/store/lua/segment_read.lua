#!lua flags=allow-oom
-- Read a part of a segment, if it is in this owner's cache. Reading a block counts as using it.
--
-- args: owner, name (the cache's), segment, part ("index", or a block's number)
-- returns: {the URL of its storage or "", the part}, or nil

if args.part ~= 'index' and not args.part:find('^%d+$') then return nil end
local cache, storage, deleting, held =
  unpack(redis.call('HMGET', segment_key(args.segment), 'cache', 'storage', 'deleting', args.part))
if not held or deleting or cache ~= cache_named(args.owner, args.name) then return nil end
if args.part ~= 'index' then
  redis.call('ZADD', SEGMENT_AGES, now, args.segment)
  redis.call('ZADD', CACHE_AGES, now, cache)
end
return {storage and redis.call('HGET', STORAGES, storage) or '', held}
